use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};

use crate::{
    autoscaling::NodeTypes,
    model::{Amount, GpuRequest, Waiting},
    queue::{Queue, Settings},
    state::{ClusterState, fixtures::*},
};

fn add_waiting(state: &mut ClusterState, count: usize, devices: &Value) {
    for _ in 0..count {
        let key = state.add_pending_pod(devices.clone());
        state.pod_mut(&key).waiting.as_mut().unwrap().unschedulable = true;
    }
}

/// The GPUs of each stand-in, from the most to the fewest.
fn gpus_asked(state: &ClusterState, groups: &[&str]) -> Vec<usize> {
    let groups = groups
        .iter()
        .map(|gpus| json!({"gpus": gpus}).to_string().parse().unwrap());
    let mut types = NodeTypes::new(groups.collect());
    types.observe(state);
    let mut queue = Queue::new(Settings {
        max_stand_ins: 5,
        ..Settings::default()
    });
    let mut gpus: Vec<_> = queue
        .step(state, Some(&types), start_time().plus_seconds(3600))
        .stand_ins
        .values()
        .map(|each| each.gpus)
        .collect();
    gpus.sort_by(|left, right| right.cmp(left));
    gpus
}

#[test]
fn waiting_pods_are_packed_on_the_nodes_that_exist_and_then_on_the_fewest_new_ones() {
    let quarter = share_of("3712Mi");
    for (nodes, groups, count, devices, expected) in [
        (&[][..], &["t4"][..], 7, &quarter, &[1, 1][..]),
        (&[], &["t4:8"], 7, &quarter, &[2]),
        (&["t4:2"], &[], 8, &quarter, &[]),
        (&["t4:2"], &[], 17, &quarter, &[2, 1]),
        (&[], &["t4"], 99, &quarter, &[1; 5]),
        // Nothing is known of the cards, so the first node has to tell.
        (&[], &[], 7, &quarter, &[1]),
        // A node runs out of pods before it runs out of GPUs.
        (&[], &["t4:8"], 111, &share_of("128Mi"), &[8, 1]),
        (&[], &["t4", "a100"], 1, &share_of("20Gi"), &[1]),
        (&["t4:2"], &[], 1, &whole_gpus(3), &[3]),
        // These could never run.
        (&["t4:2"], &[], 1, &share_of("20Gi"), &[]),
        (&[], &["t4:2"], 1, &whole_gpus(3), &[]),
        (&[], &[], 1, &share_of("1Ti"), &[]),
    ] {
        let mut state = cluster(nodes);
        add_waiting(&mut state, count, devices);
        assert_eq!(
            gpus_asked(&state, groups),
            expected,
            "{nodes:?}, {groups:?}: {count} of {devices}"
        );
    }
}

#[test]
fn a_fraction_counts_on_any_card_and_a_pod_without_its_claim_does_not_count() {
    let request = GpuRequest::new(Amount::Fraction(250, 1000), 25);
    let mut state = cluster(&[]);
    let pods: Vec<_> = (0..7).map(|_| state.add_translated_pod(&request)).collect();
    let template = request
        .template("ns", &state.sizes_for_fractions(), state.cluster())
        .unwrap();
    state.apply::<k8s_openapi::api::resource::v1::ResourceClaimTemplate>(&parse(template.clone()));
    for key in &pods {
        state.pod_mut(key).waiting.as_mut().unwrap().unschedulable = true;
    }
    assert_eq!(gpus_asked(&state, &[]), [0; 0]);

    for key in &pods {
        let claim = json!({"metadata": {"namespace": "ns", "name": key.name()}, "spec": template["spec"]["spec"]});
        state.apply::<k8s_openapi::api::resource::v1::ResourceClaim>(&parse(claim));
        state.pod_mut(key).claims[0].claim = Some(key.name().into());
    }
    assert_eq!(gpus_asked(&state, &[]), [1, 1]);
    assert_eq!(gpus_asked(&state, &["h100:8"]), [2]);
}

#[test]
fn a_pod_that_names_its_node_asks_for_no_other() {
    let mut state = cluster(&["t4"]);
    state.allocate("n0", "g0", "14Gi", 0);
    add_waiting(&mut state, 1, &share_of("3Gi"));
    assert_eq!(gpus_asked(&state, &[]), [1]);
    let waiting = state.pod_mut(&key("p0")).waiting.as_mut().unwrap();
    waiting
        .node_constraints
        .labels
        .insert("kubernetes.io/hostname".into(), "n0".into());
    assert_eq!(gpus_asked(&state, &[]), [0; 0]);
}

fn change_pods(state: &mut ClusterState, change: impl Fn(&mut Waiting)) {
    state
        .pods_mut()
        .flat_map(|pod| &mut pod.waiting)
        .for_each(|waiting| change(waiting));
}

#[test]
fn a_pod_counts_for_what_really_keeps_it_waiting() {
    let mut state = cluster(&[]);
    add_waiting(&mut state, 3, &share_of("1Gi"));
    change_pods(&mut state, |waiting| waiting.is_one_per_node = true);
    assert_eq!(gpus_asked(&state, &["t4"]), [1, 1, 1]);
    for pod in state.pods_mut() {
        pod.claims[0].claim = Some("p0".into());
    }
    assert_eq!(gpus_asked(&state, &["t4"]), [1]);
    change_pods(&mut state, |waiting| {
        waiting.volume_claims = vec!["missing".into()]
    });
    assert_eq!(gpus_asked(&state, &["t4"]), [0; 0]);
}

#[test]
fn no_more_nodes_are_asked_for_while_one_that_came_in_vain_is_there() {
    let mut state = cluster(&["t4"]);
    add_waiting(&mut state, 1, &share_of("20Gi"));
    assert_eq!(gpus_asked(&state, &["t4", "a100"]), [1]);
    state.apply::<Node>(&parse(json!({
        "metadata": {"name": "n0", "creationTimestamp": "1970-01-01T00:01:00Z"},
        "status": {"allocatable": {"cpu": "4", "memory": "16Gi", "pods": "110"}},
    })));
    assert_eq!(gpus_asked(&state, &["t4", "a100"]), [0; 0]);
}

#[test]
fn large_pods_leave_stand_ins_for_the_others() {
    let mut state = cluster(&[]);
    add_waiting(&mut state, 9, &whole_gpus(8));
    add_waiting(&mut state, 1, &whole_gpus(1));
    assert_eq!(gpus_asked(&state, &["t4:8"]), [8, 8, 1]);
}

#[test]
fn a_trickle_of_pods_seldom_replaces_their_stand_in() {
    let mut state = cluster(&[]);
    let group = json!({"gpus": "t4", "allocatable": {"cpu": "64", "memory": "256Gi"}});
    let types = NodeTypes::new(vec![group.to_string().parse().unwrap()]);
    let mut queue = Queue::new(Settings {
        max_stand_ins: 5,
        ..Settings::default()
    });
    let mut names = Vec::new();
    for _ in 0..30 {
        add_waiting(&mut state, 1, &share_of("256Mi"));
        state
            .pods_mut()
            .for_each(|pod| pod.resources.milli_cpu = 100);
        names.extend(
            queue
                .step(&state, Some(&types), start_time())
                .stand_ins
                .into_keys(),
        );
    }
    assert_eq!(names.len(), 30);
    names.dedup();
    // The sum of their CPU doubles five times.
    assert_eq!(names.len(), 6);
}
