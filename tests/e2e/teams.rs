//! This test checks what a user with the role `view` in one namespace learns.

use crate::prelude::*;

#[test]
fn each_team_sees_its_own_use_and_of_the_other_only_what_is_taken() {
    let cluster = TestCluster::new("t4");
    let teams = [
        (cluster.ns.clone(), "alpha", 4_u64, 30),
        (cluster.another_namespace(json!({})), "beta", 6, 90),
    ];
    let user = |namespace: &str| format!("member-of-{namespace}");
    for (namespace, name, gib, busy) in &teams {
        cluster
            .sh(&format!(
                "kubectl -n {namespace} create rolebinding view --clusterrole=view --user={}",
                user(namespace)
            ))
            .ok();
        cluster.create(namespace, &budget("7Gi"));
        let limits = json!({"limits": {GPU_MEMORY: format!("{gib}Gi")}});
        let script = format!(
            "exec gpu-load --memory {}Gi --busy {busy} --work kernel",
            gib - 1
        );
        cluster.create(namespace, &pod(name, &script, limits.clone()));
        cluster.pod_in(namespace, name).loaded();
        cluster.create(namespace, &pod(&format!("{name}-waits"), IDLE, limits));
    }

    for (own, other) in [(&teams[0], &teams[1]), (&teams[1], &teams[0])] {
        let (namespace, name, gib, busy) = own;
        let run = |words: &str| {
            let output = cluster.sh(&format!(
                "kubectl tranche {words} -n {namespace} --as {}",
                user(namespace)
            ));
            let all = format!("{}{}", output.out, output.err);
            assert!(
                !all.contains(other.1) && !all.contains(&format!("{}/", other.0)),
                "{all}"
            );
            output
        };
        wait_for("the team's figures", || {
            let gpu = run("top -o json").json()["gpus"][0].clone();
            let tenant = &gpu["tenants"][0];
            let is_right = tenant["used"]["memoryBytes"] == ((gib - 1) * 1024 + 104) << 20
                && tenant["activePercent"]
                    .as_u64()
                    .is_some_and(|seen| seen.abs_diff(*busy) <= 20)
                && tenant["idleSeconds"] == 0
                && gpu["booked"]["memoryBytes"] == 10_u64 << 30;
            is_right.then_some(()).ok_or(gpu.to_string())
        });
        let table = run("top").ok();
        assert_has(&table, "10Gi of 14.5Gi");
        assert_has(
            table
                .lines()
                .find(|line| line.contains("(other namespaces)"))
                .unwrap(),
            &format!("- / {}Gi", other.2),
        );

        wait_text(&format!("{name}-waits"), || run("budgets").out);
        let budgets = run("budgets -o json").json();
        assert_eq!(
            (
                items(&budgets["budgets"]).len(),
                &budgets["budgets"][0]["used"]
            ),
            (1, &json!(gib << 30))
        );
        assert_has(
            &run(&format!("why {name}-waits")).failed(),
            "GpuBudgetExceeded",
        );
        assert_has(&run(&format!("why {name}")).ok(), "It has ");
    }

    let user = user(&cluster.ns);
    let manifest = pod_with_limits("new", json!({GPU_MEMORY: "2Gi"})).to_string();
    let plan = |who: &str| cluster.kubectl(&format!("tranche plan -f - -o json{who}"), &manifest);
    let as_user = format!(" --as {user}");
    assert_has(&plan(&as_user).failed(), "the ClusterRole tranche-reader");
    assert_has(
        &cluster
            .kubectl(&format!("tranche usage{as_user}"), "")
            .failed(),
        "the ClusterRole tranche-reader",
    );
    cluster
        .kubectl(
            &format!("create clusterrolebinding {user} --clusterrole=tranche-reader --user={user}"),
            "",
        )
        .ok();
    wait_eq("the user's plan", plan("").out, || plan(&as_user).out);
}
