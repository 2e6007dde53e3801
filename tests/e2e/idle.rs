//! This test checks that an idle pod gives way to one that waits, and to no other.

use crate::prelude::*;

fn notebook(name: &str, options: &str) -> Value {
    pod(
        name,
        &format!("exec gpu-load --memory 1Gi {options}"),
        json!({"limits": {GPU_MEMORY: "3500Mi"}}),
    )
}

#[test]
fn on_a_full_gpu_a_newcomer_starts_in_place_of_the_one_idle_notebook() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let idle_after = |time: &str| json!({"tranche.dev/idle-after": time});
    cluster.patch(
        "Namespace",
        "",
        &cluster.ns,
        json!({"metadata": {"annotations": idle_after("10s")}}),
    );
    let busy = [
        notebook("busy", "--busy 10 --work kernel"),
        notebook("long-kernel", "--busy 100 --period 600000 --work kernel"),
        without_shim(notebook("unknown", "")),
    ]
    .map(|pod| cluster.add_pod(pod));
    // Its own value cannot exceed the namespace's.
    cluster.add(workload(
        "Deployment",
        1,
        annotated(notebook("idle", ""), idle_after("1h")),
    ));
    cluster.wait_pods(4, 0);
    let idle = cluster.pods("idle").remove(0);

    idle.wait_event("GpuIdle");
    let top = wait_text("reclaimable", || cluster.kubectl("tranche top", "").ok());
    assert_eq!(top.matches("reclaimable").count(), 1, "{top}");
    assert_has(
        &cluster
            .kubectl(&format!("tranche why {}", idle.name), "")
            .ok(),
        "it can be evicted now for a pod that waits",
    );
    // The plan does not know what the API server would add to the pod.
    let on_node = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": cluster.node}}});
    let newcomer = with(notebook("newcomer", ""), on_node);
    let plan = cluster
        .kubectl("tranche plan -f - -o json", &newcomer.to_string())
        .json();
    assert_eq!(
        plan["reclaimed"],
        json!([format!("{}/{}", cluster.ns, idle.name)])
    );
    idle.assert_undisturbed();

    // Its status still says that it is idle, but only a driver that answers can confirm that.
    cluster.while_driver_is_paused(|| {
        let early = cluster.add_pod(notebook("early", ""));
        wait_eq("the pod being asked about", true, || {
            idle.get()["metadata"]["annotations"][IDLE_CHECK_ANNOTATION].is_string()
        });
        wait_eq("room being kept", false, || {
            cluster.keeps_room(&cluster.node)
        });
        idle.assert_undisturbed();
        early.delete();
    });
    let newcomer = cluster.add_pod(newcomer).loaded();
    idle.wait_event("GpuReclaimed: it has not used its GPU for");
    cluster.wait_pods(4, 1);

    // The replacement does not take its turn when the newcomer has become idle too.
    wait_text("it can be evicted now", || {
        cluster.kubectl("tranche why newcomer", "").ok()
    });
    assert_has(
        &cluster.kubectl("tranche why deploy/idle", "").failed(),
        "replaces",
    );
    busy.iter()
        .chain([&newcomer])
        .for_each(Pod::assert_undisturbed);
    assert_eq!(
        cluster
            .list("Event", &cluster.ns, "fieldSelector=reason=GpuReclaimed")
            .len(),
        1
    );
}
