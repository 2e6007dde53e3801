# Two teams own four T4s each. Either borrows what the other leaves idle, and gives it back.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: t4}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: research}
spec:
  cohortName: gpus
  namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: research}}
  preemption: {reclaimWithinCohort: Any, withinClusterQueue: LowerPriority}
  resourceGroups:
  - coveredResources: [cpu, memory, tranche.dev/gpu-memory]
    flavors:
    - name: t4
      resources:
      - {name: cpu, nominalQuota: 96}
      - {name: memory, nominalQuota: 384Gi}
      - {name: tranche.dev/gpu-memory, nominalQuota: 58Gi}
---
{apiVersion: v1, kind: Namespace, metadata: {name: research}}
---
# Work that names no queue goes to the one of this name.
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: default, namespace: research}
spec: {clusterQueue: research}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: training}
spec:
  cohortName: gpus
  namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: training}}
  preemption: {reclaimWithinCohort: Any, withinClusterQueue: LowerPriority}
  resourceGroups:
  - coveredResources: [cpu, memory, tranche.dev/gpu-memory]
    flavors:
    - name: t4
      resources:
      - {name: cpu, nominalQuota: 96}
      - {name: memory, nominalQuota: 384Gi}
      - {name: tranche.dev/gpu-memory, nominalQuota: 58Gi}
---
{apiVersion: v1, kind: Namespace, metadata: {name: training}}
---
# Work that names no queue goes to the one of this name.
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: default, namespace: training}
spec: {clusterQueue: training}
---
# Kueue takes back an amount of memory, which can be scattered over many GPUs. With this class, a pod
# of whole GPUs has Tranche evict the shares in its way, and their replacements fill the gaps.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: whole-gpus}
value: 1
---
# Kueue counts neither annotations nor SMs, so work that names only those would be free.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: queued-gpus}
spec:
  matchConstraints:
    objectSelector: {matchExpressions: [{key: kueue.x-k8s.io/queue-name, operator: Exists}]}
    resourceRules:
    - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs]}
    - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [statefulsets]}
  validations:
  - expression: >-
      !object.spec.template.?metadata.?annotations.orValue({}).exists(k, k in ['gpu-fraction', 'gpu-memory']) &&
      object.spec.template.spec.containers.all(c, [c.?resources.?limits.orValue({})].all(l,
      !('nvidia.com/gpucores' in l) || l.exists(k, k == 'nvidia.com/gpu' || k.startsWith('nvidia.com/gpumem'))))
    message: Kueue cannot count this request; write tranche.dev/gpu-memory in resources.limits
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: queued-gpus}
spec: {policyName: queued-gpus, validationActions: [Deny]}
