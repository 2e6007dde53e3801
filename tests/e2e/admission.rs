//! What is refused, or warned about, when it is written.

use crate::prelude::*;

fn asking(capacity: Value) -> Value {
    one(json!({"deviceClassName": SHARED_CLASS, "capacity": {"requests": capacity}}))
}

#[test]
fn claims_and_templates_are_refused_with_the_corrected_form() {
    let c = Lease::of("t4");
    let parameters =
        json!({"apiVersion": "tranche.dev/v1alpha1", "kind": "GpuConfig", "prority": "low"});
    let config = json!({"config": [{"opaque": {"driver": DRIVER, "parameters": parameters}}]});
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
            with(one(share("1Gi", 0)), config),
            "unknown field `prority`",
        ),
        (one(with(share("1Gi", 0), whole(1))), "takes no capacity"),
        (
            one(with(share("1Gi", 0), json!({"count": 2}))),
            "write one request for each share",
        ),
        (
            one(whole(9)),
            "asks for 9 Tranche devices, and the most is 8",
        ),
    ];
    for (devices, advice) in cases {
        for object in [claim("mine", devices.clone()), template("mine", devices)] {
            let refusal = c.try_create(&c.ns, &object).unwrap_err();
            assert_has(&refusal, advice);
            assert_has(&refusal, "mine");
        }
    }
}

#[test]
fn doubtful_objects_are_accepted_with_a_warning() {
    let c = Lease::of("t4");
    let warnings = |object: Value| {
        let ran = c.kubectl("create --dry-run=server -f -", &object.to_string());
        assert_eq!(ran.code, Some(0), "{ran:?}");
        ran.err
    };
    assert_eq!(warnings(claim("fine", one(share("3Gi", 25)))), "");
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
    assert_has(
        &warnings(class("wide", "device.driver == 'gpu.tranche.dev'")),
        "selects placeholders",
    );
}

#[test]
fn a_container_cannot_name_shares_of_two_mps_gpus() {
    let c = Lease::of("t4");
    let two = |request: Value| json!({"requests": [{"name": "a", "exactly": request}, {"name": "b", "exactly": request}]});
    c.add(template("loose", two(share("1Gi", 0))));
    c.add(template(
        "sliced",
        two(selecting(share("1Gi", 0), "@.sharing == 'timeslice'")),
    ));
    assert_has(
        &c.dry_run(&c.ns, &pod_from("p", IDLE, "loose")).unwrap_err(),
        "matchAttribute: gpu.tranche.dev/uuid",
    );
    c.dry_run(&c.ns, &pod_from("p", IDLE, "sliced")).unwrap();
}

#[test]
fn the_driver_may_write_only_for_its_own_node() {
    let c = Lease::of("t4");
    let driver = text(&c.own_pods("driver")[0]["metadata"]["name"]).to_owned();
    let slice = |node: &str| {
        let spec = json!({"driver": DRIVER, "nodeName": node, "pool": {"name": "x", "generation": 1, "resourceSliceCount": 1}});
        let object = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "x"}, "spec": spec});
        let token = format!(
            "kubectl -n tranche-system create token tranche-driver --bound-object-kind Pod \
             --bound-object-name {driver}"
        );
        c.sh(&format!(
            "echo '{object}' | kubectl --token \"$({token})\" create --dry-run=server -f -"
        ))
    };
    slice("node-a").ok();
    assert_has(&slice("node-b").failed(), "only its own node's slices");
}
