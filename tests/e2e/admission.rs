//! These tests check what the webhook and the admission policies refuse, or warn about, when an
//! object is created.

use crate::prelude::*;

/// The `devices` of a claim for one share with these capacities.
fn asking(capacity: Value) -> Value {
    one(json!({"deviceClassName": SHARED_CLASS, "capacity": {"requests": capacity}}))
}

#[test]
fn claims_and_templates_are_refused_with_the_corrected_form() {
    let cluster = TestCluster::new("t4");
    let cases = [
        (
            asking(json!({"memroy": "1Gi"})),
            "no GPU has a capacity called \"memroy\"; write memory",
        ),
        (
            asking(json!({"gpu.tranche.dev/smPercent": "5"})),
            "write smPercent",
        ),
        (
            asking(json!({"memory": "0"})),
            "memory has to be above zero",
        ),
        (
            asking(json!({"memory": "-1Gi"})),
            "memory has to be above zero",
        ),
        (asking(json!({"memory": "1Pi"})), "which no GPU has"),
        (asking(json!({"memory": "2100"})), "write memory: 2100Mi"),
        (asking(json!({"memory": "2100m"})), "write memory: 2100Mi"),
        (
            asking(json!({"memory": "1Gi", "smPercent": "0.5"})),
            "write smPercent: 50",
        ),
        (
            asking(json!({"memory": "1Gi", "smPercent": "150"})),
            "write smPercent: 100 at most",
        ),
        (
            with_config(one(share("1Gi", 0)), json!({"prority": "low"})),
            "unknown field `prority`",
        ),
        (one(with(share("1Gi", 0), whole(1))), "takes no capacity"),
        (
            one(whole(9)),
            "asks for 9 Tranche devices, and the most is 8",
        ),
    ];
    let several = one(with(share("1Gi", 0), json!({"count": 2})));
    let before_1_36 =
        (kubernetes_minor() < 36).then_some((several, "write one request for each share"));
    for (devices, correction) in cases.into_iter().chain(before_1_36) {
        for object in [claim("mine", devices.clone()), template("mine", devices)] {
            let refusal = cluster.try_create(&cluster.ns, &object).unwrap_err();
            assert_has(&refusal, correction);
            assert_has(&refusal, "mine");
        }
    }
}

#[test]
fn doubtful_objects_are_accepted_with_a_warning() {
    let cluster = TestCluster::beside_others();
    let warnings = |object: Value| {
        let output = cluster.kubectl("create --dry-run=server -f -", &object.to_string());
        assert_eq!(output.code, Some(0), "{output:?}");
        output.err
    };
    assert_eq!(warnings(claim("fine", one(share("3Gi", 25)))), "");
    assert_eq!(warnings(claim("of-nothing", json!({}))), "");
    assert_eq!(warnings(template("of-nothing", json!({}))), "");
    assert_has(
        &warnings(claim("all", asking(json!({"smPercent": "5"})))),
        "it takes the whole GPU",
    );
    assert_has(
        &warnings(claim("tiny", one(share("200Mi", 0)))),
        "a CUDA context may not fit in 200Mi",
    );
    assert_has(
        &warnings(template("big", one(share("40Gi", 0)))),
        "no present GPU can hold 40Gi",
    );
    let wide = warnings(class("wide", "device.driver == 'gpu.tranche.dev'"));
    assert_eq!(
        wide.contains("selects placeholders"),
        kubernetes_minor() == 34,
        "{wide}"
    );
}

#[test]
fn a_container_cannot_name_shares_of_two_mps_gpus() {
    let cluster = TestCluster::new("t4");
    let twice = |request: Value| {
        let named = |name: &str| json!({"name": name, "exactly": request});
        json!({"requests": [named("a"), named("b")]})
    };
    cluster.add(template("loose", twice(share("1Gi", 0))));
    let refusal = cluster
        .dry_run(&cluster.ns, &pod_from("p", IDLE, "loose"))
        .unwrap_err();
    assert_has(&refusal, "matchAttribute: gpu.tranche.dev/uuid");

    let time_sliced = selecting(share("1Gi", 0), "@.sharing == 'timeslice'");
    cluster.add(template("sliced", twice(time_sliced)));
    cluster
        .dry_run(&cluster.ns, &pod_from("p", IDLE, "sliced"))
        .unwrap();
}

#[test]
fn the_driver_may_write_only_for_its_own_node() {
    let cluster = TestCluster::new("t4");
    let driver = text(&cluster.component_pods("driver")[0]["metadata"]["name"]).to_owned();
    let token = cluster.sh(&format!(
        "kubectl -n tranche-system create token tranche-driver --bound-object-kind Pod \
         --bound-object-name {driver}"
    ));
    let client = cluster.client_with_token(token.ok().trim().into());
    let as_driver = |method: &str, kind: &str, name: &str, body: &Value| {
        let path = object_path(kind, &cluster.ns, name) + "?dryRun=All";
        cluster.request_as(&client, method, &path, body)
    };

    let slice_of = |node: &str| {
        json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": "x"},
            "spec": {
                "driver": DRIVER,
                "nodeName": node,
                "pool": {"name": "x", "generation": 1, "resourceSliceCount": 1},
            },
        })
    };
    as_driver("POST", "ResourceSlice", "", &slice_of("node-a")).unwrap();
    let mut refusals = vec![as_driver("POST", "ResourceSlice", "", &slice_of("node-b"))];
    let mut existing = cluster.create("", &slice_of("node-b"));
    existing["spec"]["pool"]["generation"] = 2.into();
    refusals.push(as_driver("PUT", "ResourceSlice", "x", &existing));
    refusals.push(as_driver("DELETE", "ResourceSlice", "x", &Value::Null));
    cluster.delete("ResourceSlice", "", "x", json!({}));
    for refusal in refusals {
        assert_has(&refusal.unwrap_err(), "only its own node's slices");
    }

    // Each claim is named after the node on which it is allocated.
    let write_device_status = |node: &str| {
        cluster.add(claim(node, one(share("1Gi", 0))));
        let allocated = allocation(node, "gpu-0", "1Gi", 0);
        let id = &allocated["status"]["allocation"]["devices"]["results"][0]["shareID"];
        let device = json!({"driver": DRIVER, "pool": node, "device": "gpu-0", "shareID": id});
        let status = format!("{node}/status");
        cluster.patch("ResourceClaim", &cluster.ns, &status, allocated);
        let patch = json!({"status": {"devices": [device]}});
        as_driver("PATCH", "ResourceClaim", &status, &patch)
    };
    write_device_status("node-a").unwrap();
    let deallocation = json!({"status": {"allocation": null}});
    for refusal in [
        write_device_status("node-b"),
        as_driver("PATCH", "ResourceClaim", "node-a/status", &deallocation),
    ] {
        // From 1.36, Kubernetes has rules of its own for this, which come first.
        let refusal = refusal.unwrap_err();
        let is_by_kubernetes = kubernetes_minor() >= 36
            && ["resourceclaims/driver", "resourceclaims/binding"]
                .iter()
                .any(|right| refusal.contains(right));
        assert!(
            is_by_kubernetes || refusal.contains("claims on its own node"),
            "{refusal}"
        );
    }

    // The controller labels the nodes, so no driver may change any Node, or a claim itself.
    let label = json!({"metadata": {"labels": {"tranche.dev/gpu-node": "false"}}});
    for (kind, name) in [
        ("Node", "node-b"),
        ("Node", "node-b/status"),
        ("ResourceClaim", "node-b"),
    ] {
        let refusal = as_driver("PATCH", kind, name, &label).unwrap_err();
        assert_has(&refusal, "cannot patch");
    }
}

#[test]
fn a_claim_gets_its_status_however_its_client_spells_the_parameters() {
    let cluster = TestCluster::beside_others();
    let mut devices = one(share("2Gi", 0));
    devices["config"] = json!([{"opaque": {"driver": "gpu.tranche.dev", "parameters": "HERE"}}]);
    let as_python_sends = |claim: &Value| {
        let parameters =
            r#"{"kind": "GpuConfig", "apiVersion": "tranche.dev/v1alpha1", "priority": "low"}"#;
        claim.to_string().replace("\"HERE\"", parameters)
    };
    let path = format!(
        "/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims",
        cluster.ns
    );
    let send = |words: String, claim: &Value| {
        let mut kubectl = cluster.command(&["kubectl"]);
        CommandOutput::of(kubectl.args(words.split(' ')), &as_python_sends(claim)).json()
    };
    let mut stored = send(
        format!("create --raw {path} -f -"),
        &cluster.restrict(claim("spaced", devices)),
    );
    stored["spec"]["devices"]["config"][0]["opaque"]["parameters"] = "HERE".into();
    stored["metadata"]["labels"] = json!({"edited": "true"});
    send(format!("replace --raw {path}/spaced -f -"), &stored);

    let by_name =
        json!({"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimName": "spaced"}]}});
    let pod = cluster
        .add_pod(with(pod_from("p", IDLE, "unused"), by_name))
        .running();
    wait_eq("a status", true, || {
        cluster.get("ResourceClaim", &cluster.ns, "spaced")["status"]["devices"][0]["data"]
            .is_object()
    });
    pod.assert_undisturbed();
}
