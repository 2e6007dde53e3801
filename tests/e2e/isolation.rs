//! These tests check that tenants of one GPU share neither files nor the control of MPS, and learn
//! nothing of each other from Tranche.

use std::{fs, process::Stdio};

use crate::prelude::*;

/// The simulator's program is NVIDIA's control tool under this name.
const GET_TOOL: &str = "cp /usr/bin/tranche-sim /tmp/nvidia-cuda-mps-control";
const TOOL: &str = "/tmp/nvidia-cuda-mps-control";
const SHM_KIB: &str = "df -k /dev/shm | awk 'END {print $2}'";

fn quarter(name: &str) -> Value {
    pod(name, HOLD_1GI, json!({"limits": {NVIDIA_GPU: "0.25"}}))
}

fn in_another_namespace<'a>(cluster: &'a TestCluster, pod: &Value) -> Pod<'a> {
    let namespace = cluster.another_namespace(json!({}));
    cluster.create(&namespace, pod);
    cluster.pod_in(&namespace, text(&pod["metadata"]["name"]))
}

fn server_pid(cluster: &Cluster) -> u32 {
    cluster.pids(|command| command.contains("nvidia-cuda-mps-server"))[0]
}

#[test]
fn each_pod_has_its_own_dev_shm_and_none_has_the_servers_with_crun() {
    check_that_each_pod_has_its_own_dev_shm(&TestCluster::on_own_node(Node::Reused("t4")));
}

/// A hook mounts `/dev/shm`, and each runtime runs hooks in its own way.
#[test]
fn each_pod_has_its_own_dev_shm_and_none_has_the_servers_with_runc() {
    check_that_each_pod_has_its_own_dev_shm(&TestCluster::on_own_node(Node::Fresh("t4")));
}

fn check_that_each_pod_has_its_own_dev_shm(cluster: &TestCluster) {
    let mut pair = quarter("with-volume");
    let sidecar = container("sidecar", IDLE, json!({}));
    pair["spec"]["containers"] = json!([pair["spec"]["containers"][0], sidecar]);
    let as_user = json!({"spec": {"securityContext": {"runAsUser": 1000}}});
    let pods = [
        cluster.add_pod(with_shm_volume(pair)),
        cluster.add_pod(quarter("root")),
        in_another_namespace(cluster, &with(quarter("user"), as_user)),
    ]
    .map(|pod| pod.loaded().running());
    for pod in &pods {
        assert_eq!(
            pod.exec("ls -A /dev/shm; hostname >/dev/shm/state").ok(),
            ""
        );
        assert_has(&pod.wait_log("allocated"), "10 SMs");
    }
    for pod in &pods {
        assert_eq!(pod.exec("cat /dev/shm/state").ok().trim(), pod.name);
    }
    let [with_volume, root, user] = &pods;
    let from_sidecar = with_volume.exec_in("sidecar", "cat /dev/shm/state");
    assert_eq!(from_sidecar.ok(), "with-volume\n");
    for pod in [root, user] {
        assert_eq!(pod.exec(SHM_KIB).ok(), format!("{}\n", 8 << 20));
    }
    let of_server = format!("/proc/{}/root/dev/shm", server_pid(cluster));
    assert!(cluster.file(&of_server).is_dir());
    assert_eq!(cluster.list_dir(&of_server), [""; 0]);

    root.delete();
    let next = cluster.add_pod(quarter("next")).loaded().running();
    assert_eq!(next.exec("ls -A /dev/shm").ok(), "");
}

#[test]
fn a_root_tenant_can_neither_command_mps_nor_replace_its_socket() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let root = cluster.add_pod(quarter("root")).loaded().running();
    let other = in_another_namespace(&cluster, &quarter("other"));
    let other = other.loaded().running();
    let mps = cluster.mps_pids();
    let server = server_pid(&cluster);
    root.exec(GET_TOOL).ok();
    for command in [
        "get_server_list".to_owned(),
        "set_default_active_thread_percentage 5".into(),
        format!("shutdown_server {server} -f"),
        "quit -t 0".into(),
    ] {
        let printed = root.exec(&format!("echo {command} | {TOOL}")).out;
        assert_eq!(printed, "", "{command}");
    }
    assert_eq!(root.exec("ls $CUDA_MPS_PIPE_DIRECTORY").ok(), "control\n");
    let removal = root.exec("rm $CUDA_MPS_PIPE_DIRECTORY/control");
    assert_has(&removal.failed(), "Read-only");

    assert_eq!(cluster.mps_pids(), mps);
    for pod in [&root, &other] {
        assert_has(&pod.try_allocate("1Gi").ok(), "10 SMs");
        pod.assert_undisturbed();
    }
}

#[test]
fn the_keeper_restarts_nothing_while_another_control_tool_holds_the_daemon() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let tenant = cluster.tenant("tenant");
    let mps = cluster.mps_pids();
    let environment = fs::read(cluster.file(&format!("/proc/{}/environ", mps[0]))).unwrap();
    let environment = String::from_utf8(environment).unwrap();
    let mut variables = environment.split('\0');
    let pipe = variables.find(|each| each.starts_with("CUDA_MPS_PIPE_DIRECTORY="));
    let tool = format!("{SIM_ROOT}/usr/bin/nvidia-cuda-mps-control");
    // The tool stays connected until its input ends.
    let mut holder = cluster.command(&["env", pipe.unwrap(), &tool]);
    let mut holder = holder.stdin(Stdio::piped()).spawn().unwrap();

    let warning = "the MPS control daemon does not answer";
    let keeper = &cluster.component_pods("mps")[0]["metadata"]["name"];
    let logs = format!("kubectl logs -n tranche-system {}", text(keeper));
    let warnings = || cluster.sh(&logs).out.matches(warning).count();
    let before = warnings();
    wait_eq("a restart, or three checks", true, || {
        cluster.mps_pids() != mps || warnings() >= before + 3
    });
    holder.wait().unwrap();
    assert_eq!(cluster.mps_pids(), mps);
    tenant.assert_undisturbed();
}

#[test]
fn a_process_gets_its_share_whatever_its_environment_says() {
    let cluster = TestCluster::beside_others();
    let pod = cluster.add_pod(quarter("login")).loaded().running();
    for (environment, sms) in [
        ("-i", 10),
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=100", 10),
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=nan", 10),
        ("-u CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 10),
        ("CUDA_MPS_PIPE_DIRECTORY=/nowhere", 10),
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=10", 4),
    ] {
        let line = format!("env {environment} /usr/bin/gpu-load --memory 1Gi --seconds 0");
        assert_has(&pod.exec(&line).ok(), &format!(", {sms} SMs"));
    }
}

#[test]
fn a_pod_learns_nothing_from_the_ports_of_the_driver_and_the_controller() {
    let cluster = TestCluster::beside_others();
    cluster.tenant("fraud-model");
    let stranger = in_another_namespace(&cluster, &pod("stranger", IDLE, json!({}))).running();
    for (component, path) in [
        ("driver", "/metrics"),
        ("driver", "/v1/status"),
        ("controller", "/metrics"),
    ] {
        let address = &cluster.component_pods(component)[0]["status"]["podIP"];
        let get = |path| stranger.exec(&format!("wget -qO- http://{}:9420{path}", text(address)));
        assert_has(&get(path).failed(), "403");
        assert_eq!(get("/healthz").ok(), "ok\n");
    }
}

#[test]
fn the_https_port_answers_only_a_token_that_kubernetes_allows() {
    let cluster = TestCluster::beside_others();
    let stranger = cluster.token_with_role("stranger", None);
    let scraper = cluster.token_with_role("scraper", Some("tranche-metrics"));
    for component in ["driver", "controller"] {
        let pod = &cluster.component_pods(component)[0];
        let get = |token: &str| cluster.get_from_pod(pod, "/metrics", Some(token.into()));
        assert_has(&get("made-up").unwrap_err(), "401");
        assert_has(&get(&stranger).unwrap_err(), "403");
        assert_has(&get(&scraper).unwrap(), "tranche_");
    }
}

#[test]
fn where_clients_need_the_servers_dev_shm_only_trusted_tenants_get_mps() {
    let pool = json!({"pools": {"default": {"driverVersion": "570.148.08"}}});
    let mut cluster = TestCluster::with_values("t4", json!({"simulator": pool}));
    let reason = || text(&cluster.driver_status()["devices"][0]["sharingReason"]).to_owned();
    wait_text("its tenants would share one /dev/shm", reason);
    let apart = cluster.add_pod(quarter("apart")).running();
    assert_has(&apart.wait_log("allocated"), "40 SMs");
    wait_text("trustedTenants", || apart.limits()["notes"].to_string());
    assert_has(&apart.try_allocate("3Gi").failed(), "out of memory");

    // A GPU changes its sharing only when it has no share.
    apart.delete();
    cluster.reconfigure(json!({"driver": {"config": {"trustedTenants": true}}}));
    wait_eq("its sharing", ["mps"], || {
        cluster.device_fields("/attributes/sharing/string")
    });
    let trusted = cluster.add_pod(quarter("trusted")).running();
    assert_has(&trusted.wait_log("allocated"), "10 SMs");
    wait_text("share one /dev/shm", || {
        trusted.limits()["notes"].to_string()
    });
}

#[test]
fn a_pod_gets_two_connections_to_the_server_unless_it_says_otherwise() {
    let cluster = TestCluster::beside_others();
    let own = json!([{"name": "CUDA_DEVICE_MAX_CONNECTIONS", "value": "8"}]);
    let own = json!({"spec": {"containers": {"0": {"env": own}}}});
    for (manifest, count) in [(quarter("plain"), "2"), (with(quarter("own"), own), "8")] {
        let pod = cluster.add_pod(manifest).running();
        assert_eq!(pod.exec("echo -n $CUDA_DEVICE_MAX_CONNECTIONS").ok(), count);
    }
}
