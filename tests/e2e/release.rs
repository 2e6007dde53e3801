//! These tests package a release, publish it to a real registry on the node's loopback address, and
//! install it from there as a stranger would.

use std::{
    fs,
    path::Path,
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

use crate::prelude::*;

const REGISTRY: &str = "127.0.0.1:5000/gpu";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const REPOSITORY: &str = "https://git.example/team/tranche";

fn package(out: &Path, arguments: &[&str]) -> CommandOutput {
    let mut command = Command::new(checkout().join("hack/package"));
    command
        .env("TRANCHE_PREBUILT", "1")
        .env("TRANCHE_PROFILE", built().file_name().unwrap());
    CommandOutput::of(command.arg("--out").arg(out).args(arguments), "")
}

/// A cluster that has never seen Tranche, with a registry that holds the release.
struct Stranger<'a> {
    cluster: TestCluster,
    dist: &'a TempDir,
    servers: Vec<Child>,
}

impl<'a> Stranger<'a> {
    fn new(dist: &'a TempDir) -> Self {
        let cluster = TestCluster::dedicated(&["--no-install"]);
        let config = cluster.dir.join("registry.yaml");
        let settings = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": "/var/lib/registry"}},
            "http": {"addr": "127.0.0.1:5000"},
        });
        fs::write(&config, settings.to_string()).unwrap();
        let registry = format!("docker-registry serve {}", config.display());
        // The GPU Operator installs NVIDIA's driver here, so the chart needs no value to find it.
        let gpu = "tranche-sim --root /run/nvidia/driver serve --gpus t4 --beside-real-gpus";
        let spawn = |line: &str| {
            let mut command = cluster.command(&["bash", "-c", line]);
            let quiet = command.stdout(Stdio::null()).stderr(Stdio::null());
            quiet.spawn().unwrap()
        };
        let servers = vec![spawn(&registry), spawn(gpu)];
        wait_eq("the registry", Some(0), || {
            cluster.sh(": </dev/tcp/127.0.0.1/5000").code
        });
        let stranger = Self {
            cluster,
            dist,
            servers,
        };
        stranger.publish(REGISTRY).ok();
        stranger
    }

    fn publish(&self, registry: &str) -> CommandOutput {
        let dist = self.dist.path().to_str().unwrap();
        let words = ["hack/publish", "--plain-http", "--from", dist, registry];
        self.cluster.run(&words)
    }

    /// Runs a line outside the checkout.
    fn sh(&self, line: &str) -> CommandOutput {
        let dist = self.dist.path().display();
        self.cluster.sh(&format!("cd {dist}; {line}"))
    }

    fn assert_pods_share_the_gpu(&self) {
        let cluster = &self.cluster;
        let apply = format!("kubectl -n {} apply -f examples/quarters.yaml", cluster.ns);
        self.sh(&apply).ok();
        cluster.wait_pods(4, 1);
        assert_eq!(cluster.allocation_counts(&cluster.ns), [4]);
        for pod in cluster.pods_in_phase("Running") {
            pod.loaded();
        }
    }

    fn wait_installed(&self) {
        self.cluster.wait_ready();
        self.cluster.wait_webhook();
        wait_eq("GPUs", 1, || self.cluster.devices("node-a").len());
    }

    fn driver_image(&self) -> Value {
        self.cluster.component_pods("driver")[0]["spec"]["containers"][0]["image"].clone()
    }

    /// The servers end with the cluster.
    fn stop(self) {
        drop(self.cluster);
        for mut server in self.servers {
            server.wait().unwrap();
        }
    }
}

fn install_with_helm(dist: &TempDir) {
    let stranger = Stranger::new(dist);
    let install = format!(
        "helm install tranche oci://{REGISTRY}/charts/tranche --version {VERSION} --plain-http \
         --namespace tranche-system --create-namespace"
    );
    stranger.sh(&install).ok();
    stranger.wait_installed();
    assert_eq!(
        stranger.driver_image(),
        format!("{REGISTRY}/tranche:{VERSION}")
    );
    let test = stranger.sh("helm test tranche --namespace tranche-system");
    assert_has(&test.ok(), "Succeeded");
    stranger.assert_pods_share_the_gpu();

    let refusal = stranger.publish("127.0.0.1:5000/other").failed();
    assert_has(&refusal, "build it again with: hack/package");
    stranger.stop();
}

fn install_with_kubectl(dist: &TempDir, image: &str) {
    let stranger = Stranger::new(dist);
    stranger.sh("kubectl apply -f install.yaml").ok();
    stranger.wait_installed();
    assert_eq!(stranger.driver_image(), image);
    stranger.assert_pods_share_the_gpu();

    // A GitOps tool applies the same objects again and again.
    let trusted = stranger.cluster.webhook_ca_bundle();
    stranger.sh("kubectl apply -f install.yaml").ok();
    assert_eq!(stranger.cluster.webhook_ca_bundle(), trusted);

    // Applying all that `helm template` prints also creates the uninstall hooks.
    let chart = format!("tranche tranche-{VERSION}.tgz --namespace tranche-system");
    let hooks = format!("helm template {chart} -s templates/uninstall.yaml | kubectl apply -f -");
    stranger.sh(&hooks).ok();
    let wait = "kubectl -n tranche-system wait job --all --for=condition=Complete --timeout=120s";
    stranger.sh(wait).ok();
    assert_eq!(stranger.cluster.component_pods("controller").len(), 2);
    assert_eq!(stranger.cluster.devices("node-a").len(), 1);
    stranger.cluster.wait_pods(4, 1);
    stranger.stop();
}

fn check_attachments(dist: &Path) {
    let sh = |line: &str| {
        let mut bash = Command::new("bash");
        CommandOutput::of(bash.args(["-ec", line]).current_dir(dist), "").ok()
    };
    let read = |name: &str| fs::read_to_string(dist.join(name)).unwrap();
    sh("sha256sum --check SHA256SUMS");

    let krew: Value = serde_saphyr::from_str(&read("krew.yaml")).unwrap();
    let platforms = items(&krew["spec"]["platforms"]);
    assert_eq!(platforms.len(), 2);
    for platform in platforms {
        let downloads = format!("{REPOSITORY}/releases/download/v{VERSION}/");
        let archive = text(&platform["uri"]).strip_prefix(&downloads).unwrap();
        let checksum = text(&platform["sha256"]);
        assert_has(&read("SHA256SUMS"), &format!("{checksum}  {archive}\n"));
        sh(&format!("tar -tzf {archive} {}", text(&platform["bin"])));
    }

    let sbom: Value = serde_json::from_str(&read(&format!("tranche-{VERSION}.cdx.json"))).unwrap();
    let names = items(&sbom["components"]).iter();
    let names: Vec<&str> = names.map(|component| text(&component["name"])).collect();
    for (name, is_released) in [("rustls", true), ("glibc", true), ("protox", false)] {
        assert_eq!(names.contains(&name), is_released, "{name}");
    }
    assert!(!read("release-notes.md").contains("](docs/"));
    assert_has(&read("release-notes.md"), REPOSITORY);
}

#[test]
fn a_published_release_installs_on_a_bare_cluster_with_helm_and_with_kubectl() {
    let dist = tempfile::tempdir().unwrap();
    let plugins = tempfile::tempdir().unwrap();
    let for_windows = plugins.path().join("windows-amd64");
    fs::create_dir(&for_windows).unwrap();
    fs::write(for_windows.join("kubectl-tranche.exe"), "built elsewhere").unwrap();
    let plugins = format!("--plugins={}", plugins.path().display());
    let arguments = [&plugins, "--repository", REPOSITORY, REGISTRY];
    let image = package(dist.path(), &arguments).ok();
    assert_has(&image, "@sha256:");

    check_attachments(dist.path());
    // Both wait for a cluster from the start, so that no shared one is started between them.
    let with_helm = || install_with_helm(&dist);
    let with_kubectl = || install_with_kubectl(&dist, image.trim());
    let installs: [&(dyn Fn() + Sync); 2] = [&with_helm, &with_kubectl];
    side_by_side(installs, |install| install());
}

#[test]
fn packaging_refuses_wrong_options_before_it_writes_anything() {
    let dir = tempfile::tempdir().unwrap();
    let out = dir.path().join("dist");
    for (argument, message) in [
        ("--arch=riscv64", "amd64 or arm64, not riscv64"),
        ("--tag=v9.9.9", "but Cargo.toml has the version"),
        ("--repository=team/tranche", "is not an address"),
        ("--plugins=/nowhere", "/nowhere has no plugin"),
        ("--arch", "--arch needs a value"),
        ("--ach", "unknown option --ach"),
        ("registry.example/Team", "lower case"),
    ] {
        assert_has(&package(&out, &[argument]).failed(), message);
        assert!(!out.exists());
    }
}
