//! The API objects that the model shows to the watches.

use super::*;

impl World {
    pub(super) fn publish_pod(&mut self, name: &str) {
        let pod = &self.pods[name];
        let idle_after = pod.idle_after.map(|seconds| format!("{seconds}s"));
        let annotations = [
            (IDLE_AFTER_ANNOTATION, idle_after.as_deref()),
            (POD_GROUP_ANNOTATION, pod.gang),
            (MOVED_FROM_ANNOTATION, pod.moved_from.as_deref()),
        ];
        let annotations: BTreeMap<_, _> = annotations
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)))
            .collect();
        let turned_down = json!({"type": "PodScheduled", "status": "False"});
        let mut object = json!({
            "metadata": {
                "namespace": pod.namespace, "name": name, "uid": name,
                "annotations": annotations,
                "ownerReferences": pod.owner.map(|uid| json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": uid, "uid": uid, "controller": true}])),
                "creationTimestamp": self.time(pod.created),
                "deletionTimestamp": pod.deadline.map(|second| self.time(second)),
            },
            "spec": {
                "containers": [],
                "priority": pod.priority,
                "preemptionPolicy": pod.never_preempts.then_some("Never"),
                "terminationGracePeriodSeconds": pod.grace,
                "nodeName": pod.gpu.as_ref().map(|(node, _)| node),
                "schedulingGates": pod.is_gated.then(|| json!([{"name": SCHEDULING_GATE}])),
                "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": format!("gib-{}", pod.gib)}],
            },
            "status": {
                "phase": if pod.gpu.is_some() { "Running" } else { "Pending" },
                "nominatedNodeName": pod.nominated,
                "conditions": pod.is_turned_down.then_some([turned_down]),
                "resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": pod.claim}],
            },
        });
        add_sizing(pod, &mut object);
        self.publish(0, Change::Pod(self.key(name), Some(object)));
    }

    pub(super) fn claim_object(
        &self,
        name: &str,
        claim: &str,
        gpu: Option<&(String, usize)>,
    ) -> Value {
        let pod = &self.pods[name];
        let size = format!("{}Gi", pod.gib);
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": name, "controller": true});
        let mut usage = usage_of(pod);
        usage["idleSince"] = json!(pod.idle_since.map(|second| self.time(second)));
        let status = gpu.map(|(node, gpu)| {
            json!({
                "devices": [{"driver": DRIVER, "pool": node, "device": format!("g{gpu}"), "data": {"usage": usage, "gpu": {}}}],
                "allocation": {"devices": {"results": [allocation_result(node, &format!("g{gpu}"), &size, 0)]}},
                "reservedFor": [{"resource": "pods", "name": name, "uid": name}],
            })
        });
        json!({
            "metadata": {"namespace": pod.namespace, "name": claim, "uid": claim, "ownerReferences": [owner]},
            "spec": {"devices": share_of(&size)},
            "status": status,
        })
    }

    pub(super) fn publish_node(&mut self, name: &str) {
        let node = &self.nodes[name];
        let rooms = node
            .rooms
            .iter()
            .map(|(key, room)| (key, json!(room).to_string()));
        let destinations = node
            .destinations
            .iter()
            .map(|(key, each)| (key, json!(each).to_string()));
        let annotations: BTreeMap<_, _> = rooms
            .chain(destinations)
            .chain(node.reclaims.iter().map(|(key, text)| (key, text.clone())))
            .collect();
        let labels = node.has_wake_label.then(|| json!({WAKE_LABEL: "true"}));
        let object = json!({
            "metadata": {"name": name, "annotations": annotations, "labels": labels},
            "status": {"allocatable": {"cpu": "64", "memory": "256Gi", "pods": "110"}},
        });
        self.publish(2, Change::Node(object));
    }
}
