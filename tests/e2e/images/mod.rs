//! These tests check that a container finds the right files of NVIDIA's driver, whatever its image
//! brings along, and whether or not the node has NVIDIA's container toolkit.

use std::{env::consts::ARCH, fs, path::Path, process::Command};

use crate::prelude::*;

const VERSION: &str = "580.65.06";
const COMPAT_IMAGE: &str = "localhost/with-compat:dev";

/// Runs one of the scripts in this directory on the node.
fn run_script(cluster: &Cluster, name: &str, arguments: &[&str]) {
    let script = checkout().join("tests/e2e/images").join(name);
    let mut command = cluster.command(&["bash", script.to_str().unwrap()]);
    CommandOutput::of(command.args(arguments), "").ok();
}

fn create_file(path: &Path) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, "").unwrap();
}

fn create_library(path: &Path, soname: &str) {
    create_file(path);
    let mut cc = Command::new("cc");
    cc.args([
        "-shared",
        "-xc",
        "/dev/null",
        &format!("-Wl,-soname,{soname}"),
        "-o",
    ]);
    CommandOutput::of(cc.arg(path), "").ok();
}

#[test]
fn a_container_gets_what_nvidias_toolkit_would_give_it() {
    let cluster = TestCluster::on_own_node(Node::Fresh("t4:2"));
    let list = include_str!("toolkit-files.txt")
        .replace("LIB", &format!("usr/lib/{ARCH}-linux-gnu"))
        .replace("VERSION", VERSION)
        .replace("ARCH", ARCH);
    let mut expected = Vec::new();
    for line in list
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
    {
        let words: Vec<&str> = line.split_whitespace().collect();
        let on_host = cluster.file(&format!("{SIM_ROOT}/{}", words[0]));
        match words[1..] {
            [in_container] if in_container.starts_with('/') => {
                create_file(&on_host);
                expected.push(in_container.to_owned());
            }
            ref names => {
                create_library(&on_host, names[0]);
                expected.extend(
                    names
                        .iter()
                        .map(|name| format!("/usr/lib/{ARCH}-linux-gnu/{name}")),
                );
            }
        }
    }
    create_library(
        &cluster.file(&format!(
            "{SIM_ROOT}/usr/lib/{ARCH}-linux-gnu/libother.so.1"
        )),
        "libother.so.1",
    );
    cluster.restart_driver();

    for (name, request) in [
        ("whole", on_gpu(1, whole(1))),
        ("share", on_gpu(0, share("1Gi", 0))),
    ] {
        cluster.add(template(name, one(request)));
        let as_nobody =
            json!({"spec": {"securityContext": {"runAsUser": 65534, "runAsGroup": 65534}}});
        let pod = cluster
            .add_pod(with(pod_from(name, IDLE, name), as_nobody))
            .running();
        pod.exec(&format!("ls {}", expected.join(" "))).ok();
        pod.exec("ls /usr/local/nvidia/lib64/libother*").failed();
    }
    let drm_nodes = cluster.pod("whole").exec("stat -c '%n %a' /dev/dri/*").ok();
    assert_eq!(drm_nodes, "/dev/dri/card1 666\n/dev/dri/renderD129 666\n");
}

#[test]
fn an_image_finds_the_right_libcuda_with_and_without_nvidias_hook() {
    let cluster = TestCluster::on_own_node(Node::Fresh("t4:4"));
    let base = built().join("images/tranche-sim.tar");
    run_script(
        &cluster,
        "import-compat-image",
        &[base.to_str().unwrap(), COMPAT_IMAGE],
    );

    // Returns all that `gpu-load` prints. The test's usual image has no `ld.so.conf` and no cache.
    let output_of = |image: &str, request: Value, environment: &str| {
        let name = format!("p{}", fastrand::u32(..));
        let script = format!("{environment} gpu-load --percent 1 --seconds 0 2>&1; echo ended");
        cluster.add(template(&name, one(request)));
        let image = json!({"spec": {"containers": {"0": {"image": image}}}});
        let pod = cluster.add_pod(with(pod_from(&name, &script, &name), image));
        let output = pod.wait_log("ended");
        pod.delete();
        output
    };
    let through_shim = "a total of 2968Mi";
    let from_host = "a total of 14912Mi";
    let check_all = |whole_gpu_with_compat: &str| {
        let shares = [
            (IMAGE, ""),
            (COMPAT_IMAGE, ""),
            (COMPAT_IMAGE, "LD_LIBRARY_PATH=/usr/local/cuda/compat/lib"),
        ]
        .map(|(image, environment)| (image, on_gpu(0, share("3Gi", 0)), environment, through_shim));
        // NVIDIA's CUDA images set this variable.
        let of_nvidia = "LD_LIBRARY_PATH=/usr/local/nvidia/lib64";
        let whole_gpus = [
            (IMAGE, on_gpu(1, whole(1)), "", from_host),
            (COMPAT_IMAGE, on_gpu(2, whole(1)), "", whole_gpu_with_compat),
            (
                COMPAT_IMAGE,
                on_gpu(3, whole(1)),
                of_nvidia,
                whole_gpu_with_compat,
            ),
        ];
        side_by_side(
            shares.into_iter().chain(whole_gpus),
            |(image, request, environment, expected)| {
                assert_has(&output_of(image, request, environment), expected);
            },
        );
    };
    check_all(from_host);

    let hook = cluster.file(&format!("{SIM_ROOT}/usr/bin/nvidia-cdi-hook"));
    fs::copy(checkout().join("tests/e2e/images/nvidia-cdi-hook"), hook).unwrap();
    cluster.restart_driver();
    check_all("the compat library was loaded");
}
