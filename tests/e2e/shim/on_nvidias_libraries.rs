//! These tests load NVIDIA's own libraries and tools through the shim, as far as they work without
//! a GPU. `hack/setup` fetches them.

use std::{
    env::consts::ARCH,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tranche_driver::host::{
    filesystem::Host,
    root::{DriverRoot, Library},
};

use super::{Installed, with_private_dev};
use crate::prelude::*;

/// Returns the path of a library of driver 550, which comes from Debian's packages.
fn from_debian(name: &str) -> PathBuf {
    let dir = tools().join(format!(
        "debian/root/usr/lib/{ARCH}-linux-gnu/nvidia/current"
    ));
    fs::canonicalize(dir.join(name)).unwrap()
}

fn in_front_of(libcuda: PathBuf) -> Installed {
    let library = |path, name: &str| Library {
        path,
        names: vec![format!("{name}.so.1"), format!("{name}.so")],
    };
    let libraries = vec![
        library(libcuda, "libcuda"),
        library(from_debian("libnvidia-ml.so.1"), "libnvidia-ml"),
    ];
    let root = DriverRoot {
        libraries,
        ..DriverRoot::default()
    };
    Installed::new(&Host("/".into()), &root)
}

/// Returns the libraries of driver 550 and of driver 595.
pub fn real_libcudas() -> [PathBuf; 2] {
    let new = tools().join("conda/nvidia/cuda-compat/libcuda.so.595.45.04");
    [from_debian("libcuda.so.1"), new]
}

/// Installs the shim on both drivers, unless those could not be fetched.
fn shims() -> Option<[Installed; 2]> {
    was_fetched(&tools().join("nvidia/complete")).then(|| real_libcudas().map(in_front_of))
}

#[test]
fn lookups_give_our_functions_for_memory_and_work_and_nvidias_for_the_rest() {
    for shim in shims().iter().flatten() {
        shim.python("nvidia.py", "lookups", &[]);
    }
}

#[test]
fn a_program_finds_the_same_names_as_without_the_shim() {
    for shim in shims().iter().flatten() {
        shim.python("nvidia.py", "same_names", &[]);
    }
}

#[test]
fn the_cuda_runtimes_11_12_and_13_take_our_functions() {
    let Some([old, new]) = shims() else { return };
    let runtime = |path: &str| tools().join("nvidia").join(path);
    let cuda_11 = runtime("nvidia-cuda-runtime-cu11/nvidia/cuda_runtime/lib/libcudart.so.11.0");
    let cuda_12 = runtime("nvidia-cuda-runtime-cu12/nvidia/cuda_runtime/lib/libcudart.so.12");
    let cuda_13 = runtime("nvidia-cuda-runtime/nvidia/cu13/lib/libcudart.so.13");
    for shim in [&old, &new] {
        shim.python("nvidia.py", "runtime", &[&cuda_11]);
        shim.python("nvidia.py", "runtime", &[&cuda_12]);
    }
    // Driver 550 is too old for CUDA 13.
    new.python("nvidia.py", "runtime", &[&cuda_13]);
}

#[test]
fn pynvml_and_nvidia_smi_load_it_and_say_what_they_say_without_it() {
    let Some([shim, _]) = shims() else { return };
    shim.python(
        "nvidia.py",
        "pynvml",
        &[&tools().join("nvidia/nvidia-ml-py")],
    );

    let smi = || shim.command(tools().join("debian/root/usr/lib/nvidia/current/nvidia-smi"));
    let real_nvml = from_debian("libnvidia-ml.so.1");
    let real_dir = real_nvml.parent().unwrap();
    let without = CommandOutput::of(smi().arg("-L").env("LD_LIBRARY_PATH", real_dir), "");
    let with = CommandOutput::of(smi().arg("-L").env("LD_DEBUG", "bindings"), "");
    assert_eq!(with.code, without.code);
    assert_eq!(with.out, without.out);
    assert_has(
        &with.err,
        "libnvidia-ml.real.so [0]: normal symbol `nvmlInitWithFlags'",
    );
}

#[test]
fn a_program_that_is_linked_against_it_runs() {
    for shim in shims().iter().flatten() {
        // nvcc links in the first way, and Triton in the second.
        for library in ["-lcuda", "-l:libcuda.so.1"] {
            let program = shim.compile("linked.c", &["-Wl,--as-needed", library]);
            assert_has(
                &CommandOutput::of(&mut shim.command(program), "").ok(),
                "CUDA_ERROR_OUT_OF_MEMORY",
            );
        }
    }
}

#[test]
fn it_loads_on_glibc_2_17() {
    let Some([_, shim]) = shims() else { return };
    let sysroot = tools().join(format!("conda/nvidia/{ARCH}-conda-linux-gnu/sysroot"));
    let glibc = sysroot.join("lib64");
    let option = |name: &str, path: &Path| format!("{name}{}", path.display());
    let root = option("--sysroot=", &sysroot);
    let start_files = option("-B", &sysroot.join("usr/lib64"));
    let dependencies = option("-Wl,-rpath-link,", &glibc);
    let program = shim.compile(
        "linked.c",
        &[
            &root,
            &start_files,
            &dependencies,
            "-lcuda",
            "-Wl,--no-as-needed",
            "-lnvidia-ml",
        ],
    );

    let mut loader = with_private_dev(glibc.join("ld-2.17.so"));
    loader
        .arg("--library-path")
        .arg(std::env::join_paths([&glibc, &shim.files.dir]).unwrap())
        .arg(program);
    let output = CommandOutput::of(loader.env("LD_BIND_NOW", "1"), "");
    assert_eq!(output.err, "");
    assert_has(&output.ok(), "CUDA_ERROR_OUT_OF_MEMORY");
}

#[test]
fn nvidias_files_need_no_newer_glibc_than_a_releases_image_has() {
    if !was_fetched(&tools().join("nvidia/complete")) {
        return;
    }
    let minor_after = |text: &str| -> Option<u32> {
        let mut numbers = text.split(|character: char| !character.is_ascii_digit());
        numbers.next()?.parse().ok()
    };
    let script = fs::read_to_string(checkout().join("hack/lib/cross.sh")).unwrap();
    let pinned = minor_after(script.split_once("\nglibc=2.").unwrap().1).unwrap();
    for file in [
        from_debian("libcuda.so.1"),
        from_debian("libnvidia-ml.so.1"),
        tools().join("conda/nvidia/cuda-compat/libcuda.so.595.45.04"),
        tools().join("debian/root/usr/lib/nvidia/current/nvidia-smi"),
        tool("nvidia-cuda-mps-control"),
    ] {
        let mut readelf = Command::new("readelf");
        let versions = CommandOutput::of(readelf.arg("--version-info").arg(&file), "").ok();
        let needed = versions.split("GLIBC_2.").skip(1).filter_map(minor_after);
        assert!(needed.max().unwrap() <= pinned, "{}", file.display());
    }
}
