use crate::{
    model::{Now, Pod, Strategy, Waiting},
    placement::release::*,
    queue::{Queue, Settings},
    state::{ClusterState, fixtures::*},
};

type Change = fn(&mut Pod);

fn waiting(pod: &mut Pod) -> &mut Waiting {
    pod.waiting.as_mut().unwrap()
}

/// A cluster with one T4, and the gated pod `p0`.
fn with_gated_pod(memory: &str) -> ClusterState {
    let mut state = cluster(&["t4"]);
    state.add_pending_pod(share_of(memory));
    waiting(the_pod(&mut state)).gated = true;
    state
}

fn the_pod(state: &mut ClusterState) -> &mut Pod {
    state.pod_mut(&key("p0"))
}

fn describe(actions: &[Action]) -> String {
    let describe_one = |action: &Action| match action {
        Action::Reserve { nomination, .. } => format!("reserve {}", nomination.node),
        Action::Unreserve(_) => "unreserve".into(),
        Action::Clear { .. } => "clear".into(),
        Action::Release(Release {
            node: Some(node), ..
        }) => format!("release to {node}"),
        Action::Release(_) => "release".into(),
        Action::Reorder(reorder) => format!("reorder {}", reorder.node),
        Action::Count(outcome) => format!("count {outcome:?}"),
    };
    actions
        .iter()
        .map(describe_one)
        .collect::<Vec<_>>()
        .join(", ")
}

/// One pass of the leader.
fn lead(queue: &mut Queue, state: &mut ClusterState, now: Now) -> Vec<Action> {
    let mut actions = queue.step(state, None, now).placement;
    for action in &actions {
        if let Action::Reserve { pod, nomination } = action {
            state.set_nomination(pod, Some(nomination.clone()));
        }
    }
    actions.extend(queue.release_due(state, now));
    actions
}

#[test]
fn a_gated_pod_is_released_once_and_with_a_node_if_that_can_help() {
    let unchanged: Change = |_| {};
    let placement_off: Change = |pod| waiting(pod).strategy = Some(Strategy::Off);
    let other_gate: Change = |pod| waiting(pod).held_by_others = true;
    let no_claim: Change = |pod| pod.claims[0].claim = Some("missing".into());
    for (memory, change, seconds, expected) in [
        ("1Gi", unchanged, 0, "reserve n0, release to n0"),
        ("99Gi", unchanged, 0, "count NoFit, release"),
        ("1Gi", placement_off, 0, "release"),
        ("1Gi", other_gate, 0, "release"),
        ("1Gi", no_claim, 3, ""),
        ("1Gi", no_claim, 4, "release"),
    ] {
        let mut state = with_gated_pod(memory);
        change(the_pod(&mut state));
        let mut gated = Queue::new(Settings::default());
        let now = start_time().plus_seconds(seconds);
        assert_eq!(describe(&lead(&mut gated, &mut state, now)), expected);
        assert_eq!(describe(&lead(&mut gated, &mut state, now)), "");
    }
}

#[test]
fn a_failed_nomination_is_retried_once_and_each_pod_is_counted_once() {
    let no_node = Err(ReleaseError::Nomination);
    let gate_kept = Err(ReleaseError::Gate);
    for (results, expected) in [
        (vec![Ok(())], "count Nominated"),
        (vec![no_node, Ok(())], "release to n0; count Nominated"),
        (
            vec![no_node, no_node, Ok(())],
            "release to n0; unreserve, count NominationFailed, release; ",
        ),
        (
            vec![gate_kept, gate_kept, Ok(())],
            "count Nominated, release; release; ",
        ),
    ] {
        let mut state = with_gated_pod("1Gi");
        let mut actions = lead(
            &mut Queue::new(Settings::default()),
            &mut state,
            start_time(),
        );
        let mut steps = Vec::new();
        for result in results {
            let Some(Action::Release(release)) = actions.pop() else {
                panic!("no release is under way after {steps:?}");
            };
            actions = after_release(&state, release, result);
            steps.push(describe(&actions));
        }
        assert_eq!(steps.join("; "), expected);
    }
}

#[test]
fn a_nomination_ends_when_the_pod_goes_or_has_waited_too_long() {
    let unchanged: Change = |_| {};
    let bound: Change = |pod| pod.node = Some("n0".into());
    let deleting: Change = |pod| pod.is_terminating = true;
    let unschedulable: Change = |pod| waiting(pod).unschedulable = true;
    for (change, seconds, expected) in [
        (unchanged, 120, ""),
        (unchanged, 121, "unreserve"),
        (bound, 120, ""),
        (deleting, 0, "unreserve"),
        (unschedulable, 10, ""),
        (unschedulable, 11, "unreserve"),
    ] {
        let mut state = with_gated_pod("1Gi");
        let start = start_time();
        lead(&mut Queue::new(Settings::default()), &mut state, start);
        change(the_pod(&mut state));
        let actions = GatedPods::default().retire_nominations(&state, start.plus_seconds(seconds));
        assert_eq!(describe(&actions), expected, "after {seconds} s");
    }
}

#[test]
fn a_standby_releases_only_the_pods_that_the_leader_has_left_waiting() {
    let state = with_gated_pod("1Gi");
    for (has_leader, seconds, expected) in [
        (false, 19, vec![]),
        (false, 20, vec![key("p0")]),
        (true, 299, vec![]),
        (true, 300, vec![key("p0")]),
    ] {
        assert_eq!(
            overdue_pods(&state, has_leader, start_time().plus_seconds(seconds)),
            expected
        );
    }
}

#[test]
fn a_nominated_node_is_cleared_once_wherever_the_scheduler_would_leave_it() {
    let unchanged: Change = |_| {};
    let no_claim: Change = |pod| {
        pod.claims[0].claim = None;
        pod.claims[0].template = Some("quarter".into());
    };
    let turned_down: Change = |pod| waiting(pod).unschedulable = true;
    let never_preempts: Change = |pod| {
        waiting(pod).unschedulable = true;
        waiting(pod).preemptor.may_evict = false;
    };
    for (change, is_ours, seconds, expected) in [
        (unchanged, true, 0, ""),
        (unchanged, true, 121, "unreserve, clear"),
        (no_claim, true, 0, "unreserve, clear"),
        (no_claim, false, 0, "clear"),
        (never_preempts, false, 0, "clear"),
        (turned_down, false, 0, ""),
    ] {
        let mut state = with_gated_pod("1Gi");
        state.apply::<k8s_openapi::api::resource::v1::ResourceClaimTemplate>(&parse(
            serde_json::json!({
                "metadata": {"namespace": "ns", "name": "quarter"},
                "spec": {"spec": {"devices": share_of("1Gi")}},
            }),
        ));
        let start = start_time();
        if is_ours {
            lead(&mut Queue::new(Settings::default()), &mut state, start);
        }
        waiting(the_pod(&mut state)).nominated_node = Some("n0".into());
        change(the_pod(&mut state));
        let mut gated = GatedPods::default();
        let mut retire =
            || describe(&gated.retire_nominations(&state, start.plus_seconds(seconds)));
        assert_eq!(retire(), expected);
        assert!(!retire().contains("clear"));
    }
}
