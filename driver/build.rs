fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["registration.proto", "dra.proto", "health.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().compile_fds(files)?)
}
