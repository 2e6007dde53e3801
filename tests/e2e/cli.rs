//! `kubectl tranche`.

use std::process::Command;

use crate::prelude::*;

#[test]
fn top_why_and_doctor_tell_an_administrator_and_a_namespaces_user_what_they_may_know() {
    let c = Lease::of("t4:2");
    let tenant = c.tenant("tenant");
    c.launch("whole", whole(1), IDLE).running();
    c.launch("waiter", share("13Gi", 0), IDLE)
        .wait_event("GpuFull");

    let table = wait_text("1.1Gi / 3Gi ", || c.kubectl("tranche top", "").ok());
    assert!(
        table.contains(&format!("{}/tenant", c.ns))
            && !table.contains("placeholder")
            && !table.contains('\x1b'),
        "{table}"
    );
    let top = c.kubectl("tranche top -o json", "").json();
    assert_eq!(
        (
            items(&top["gpus"]).len(),
            &top["gpus"][0]["tenants"][0]["pods"]
        ),
        (2, &json!(["tenant"]))
    );
    assert_eq!(
        serde_saphyr::from_str::<Value>(&c.kubectl("tranche top -o yaml", "").ok()).unwrap(),
        top
    );
    assert_has(
        &c.sh("grep -m1 GPU- <(kubectl tranche top --watch -o wide 2>/dev/null)")
            .out,
        "GPU-",
    );

    let why = c.kubectl("tranche why pod/waiter", "");
    assert_eq!(why.code, Some(1));
    [
        &tenant.device(),
        "1.5Gi short",
        "To make it fit: ask for memory: 11.5Gi",
    ]
    .into_iter()
    .for_each(|part| assert_has(&why.out, part));
    assert_has(&c.kubectl("tranche why tenant", "").ok(), "does not wait");
    assert_eq!(c.kubectl("tranche why nobody", "").code, Some(2));
    wait_text("a probe pod was given its GPU", || {
        Some(c.kubectl("tranche doctor", ""))
            .filter(|ran| ran.code == Some(0))
            .map(|ran| ran.out)
            .unwrap_or_default()
    });

    c.kubectl(
        "create role reader --verb=get,list --resource=pods,events,resourceclaims",
        "",
    )
    .ok();
    c.kubectl("create rolebinding reader --role=reader --user=limited", "")
        .ok();
    let own = wait_for("the role", || {
        Some(c.kubectl("tranche top --as limited", ""))
            .filter(|ran| ran.out.contains("/tenant"))
            .ok_or(String::new())
    });
    assert_has(&own.err, "you may not read the whole cluster");
    assert_has(
        &c.kubectl("tranche why waiter --as limited", "").failed(),
        "needs 13Gi; the most free",
    );
}

#[test]
fn plan_counts_nodes_with_no_cluster() {
    let plan = |words: &str| {
        let mut command = Command::new(built().join("kubectl-tranche"));
        Ran::of(
            command
                .current_dir(checkout())
                .args(["plan", "--offline", "-o=json"])
                .args(words.split(' ')),
            "kind: [",
        )
    };
    let found =
        plan("-f deploy/examples/workers.yaml -f deploy/examples/halves.yaml --add-node t4:2")
            .json();
    assert_eq!(
        [&found["placed"], &found["waiting"], &found["nodesToAdd"]],
        [23, 0, 3]
    );
    assert_eq!(plan("-f - --add-node t4").code, Some(2));
    assert_has(
        &plan("-f deploy/examples --add-node k80").failed(),
        "unknown GPU model",
    );
}
