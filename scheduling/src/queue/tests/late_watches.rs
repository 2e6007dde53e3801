//! These tests run the leader and a standby against a model of Kubernetes whose watches are late.

use std::collections::{BTreeSet, VecDeque};

use k8s_openapi::api::{core::v1::Pod, resource::v1::ResourceClaim};
use serde_json::{Value, json};

use crate::{
    model::{Now, SCHEDULING_GATE, Strategy},
    placement::release::{Action, overdue_pods},
    queue::{Queue, Settings},
    state::{ClusterState, fixtures::*},
};

const NODES: usize = 12;

/// Each queue holds objects, with the second at which the controller sees them.
#[derive(Default)]
struct Watches {
    pods: VecDeque<(u64, Value)>,
    claims: VecDeque<(u64, Value)>,
}

fn pod(name: &str, spec: Value) -> Value {
    let mut pod = json!({"metadata": {"namespace": "ns", "name": name, "uid": name}, "spec": spec});
    pod["spec"]["containers"] = json!([]);
    pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": name}]);
    pod
}

fn claim(name: &str, status: Value) -> Value {
    let spec = json!({"devices": share_of("3712Mi")});
    json!({"metadata": {"namespace": "ns", "name": name}, "spec": spec, "status": status})
}

/// Returns the pods that are released, each with its nominated node.
fn lead(leader: &mut Queue, state: &mut ClusterState, now: Now) -> Vec<(String, String)> {
    let mut released = Vec::new();
    let mut carry_out = |state: &mut ClusterState, actions: Vec<Action>| {
        for action in actions {
            match action {
                Action::Reserve { pod, nomination } => state.set_nomination(&pod, Some(nomination)),
                Action::Unreserve(pod) => state.set_nomination(&pod, None),
                Action::Release(release) => {
                    released.push((release.pod.name().into(), release.node.unwrap().to_string()))
                }
                Action::Count(_) | Action::Reorder(_) | Action::Clear { .. } => {}
            }
        }
    };
    carry_out(state, leader.gated_pods.retire_nominations(state, now));
    let actions = leader.step(state, None, now).placement;
    carry_out(state, actions);
    let due = leader.release_due(state, now);
    carry_out(state, due);
    released
}

/// A quarter of a GPU arrives each second. Returns the number of nodes that the pods are bound to.
fn nodes_used(strategy: Strategy, pods: u64, pod_delay: u64, claim_delay: u64) -> usize {
    let mut state = cluster(&["t4:2"; NODES]);
    let mut leader = Queue::new(Settings {
        default_strategy: strategy,
        ..Settings::default()
    });
    let mut watches = Watches::default();
    let mut bound: Vec<String> = Vec::new();
    let start = start_time();
    for second in 0..250 {
        if second < pods {
            let name = format!("p{second}");
            state.apply::<ResourceClaim>(&parse(claim(&name, Value::Null)));
            state.apply::<Pod>(&parse(pod(
                &name,
                json!({"schedulingGates": [{"name": SCHEDULING_GATE}]}),
            )));
        }
        while let Some((_, object)) = watches.pods.pop_front_if(|(due, _)| *due <= second) {
            state.apply::<Pod>(&parse(object));
        }
        while let Some((_, object)) = watches.claims.pop_front_if(|(due, _)| *due <= second) {
            state.apply::<ResourceClaim>(&parse(object));
        }
        let now = start.plus_seconds(second);
        assert_eq!(overdue_pods(&state, true, now), []);
        for (name, node) in lead(&mut leader, &mut state, now) {
            let tenants = bound.iter().filter(|other| **other == node).count();
            assert!(tenants < 8, "{name} was sent to the full node {node}");
            let result = allocation_result(&node, &format!("g{}", tenants / 4), "3712Mi", 0);
            let status = json!({
                "allocation": {"devices": {"results": [result]}},
                "reservedFor": [{"resource": "pods", "name": name, "uid": name}],
            });
            watches
                .claims
                .push_back((second + claim_delay, claim(&name, status)));
            watches
                .pods
                .push_back((second + pod_delay, pod(&name, json!({"nodeName": node}))));
            bound.push(node);
        }
    }
    assert_eq!(bound.len() as u64, pods);
    assert!(state.nominations().is_empty());
    BTreeSet::from_iter(bound).len()
}

#[test]
fn placement_is_exact_whichever_watch_is_late() {
    for (pod_delay, claim_delay) in [(0, 0), (0, 3), (3, 0), (1, 15), (15, 1)] {
        assert_eq!(nodes_used(Strategy::Pack, 24, pod_delay, claim_delay), 3);
        assert_eq!(
            nodes_used(Strategy::Spread, NODES as u64, pod_delay, claim_delay),
            NODES
        );
    }
}
