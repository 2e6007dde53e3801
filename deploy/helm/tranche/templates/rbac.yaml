{{- range list "driver" "controller" }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: tranche-{{ . }}, namespace: {{ $.Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: tranche-{{ . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tranche-{{ . }}}
subjects: [{kind: ServiceAccount, name: tranche-{{ . }}, namespace: {{ $.Release.Namespace }}}]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: tranche-driver}
rules:
# The policy tranche-own-node holds these writes to the driver's own node.
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch]}
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/driver]
  resourceNames: [gpu.tranche.dev]
  verbs: ["associated-node:patch"]
# Claims are listed only to rebuild a damaged ledger.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list]}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
# These two check the callers of port 9421.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: tranche-controller}
rules:
- {apiGroups: [resource.k8s.io], resources: [resourceslices, deviceclasses, devicetaintrules], verbs: [list, watch]}
# The policy tranche-gpu-order holds this to the order of our own devices.
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [patch]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates], verbs: [get, list, watch, create, delete]}
- {apiGroups: [""], resources: [namespaces, nodes, resourcequotas, limitranges], verbs: [list, watch]}
- {apiGroups: [tranche.dev], resources: [learnedsizes], verbs: [get, list, watch, create, patch]}
# These two lead from a pod to the Deployment or the CronJob that is to own its LearnedSize.
- {apiGroups: [apps], resources: [replicasets], verbs: [get]}
- {apiGroups: [batch], resources: [jobs], verbs: [get]}
- {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
- {apiGroups: [scheduling.k8s.io], resources: [podgroups], verbs: [list, watch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
- {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
- {apiGroups: [""], resources: [nodes/status, resourcequotas/status], verbs: [patch]}
- {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [list, watch, create]}
- {apiGroups: [node.k8s.io], resources: [runtimeclasses], resourceNames: [nvidia, nvidia-cdi, nvidia-legacy], verbs: [delete]}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
# These two check the callers of port 9421.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingwebhookconfigurations]
  verbs: [list, watch]
{{- if include "tranche.checksPolicies" . }}
# The policy tranche-dry-runs holds this to dry runs.
- {apiGroups: [""], resources: [pods], verbs: [create]}
{{- end }}
# With resourceNames, list and watch are allowed only with the field selector metadata.name.
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
  resourceNames: [tranche]
  verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: tranche-controller, namespace: {{ .Release.Namespace }}}
rules:
- {apiGroups: [""], resources: [secrets], resourceNames: [tranche-webhook], verbs: [get, list, watch, update, create, patch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [tranche-budgets, tranche-quotas, tranche-recent-sizes], verbs: [get, update, create, patch]}
- {apiGroups: [apps], resources: [deployments], resourceNames: [tranche-controller], verbs: [get]}
- {apiGroups: [""], resources: [pods], verbs: [delete]}
{{- if include "tranche.hasStandIns" . }}
- {apiGroups: [""], resources: [pods], verbs: [create]}
- {apiGroups: [""], resources: [podtemplates], resourceNames: [tranche-stand-in], verbs: [get]}
{{- end }}
- {apiGroups: [apps], resources: [daemonsets], resourceNames: [tranche-mps], verbs: [get, list, watch]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [tranche-controller], verbs: [get, update, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: tranche-controller, namespace: {{ .Release.Namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tranche-controller}
subjects: [{kind: ServiceAccount, name: tranche-controller, namespace: {{ .Release.Namespace }}}]
---
# Not bound to anyone. It lets `kubectl tranche` show GPUs to users who can otherwise read only their namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: tranche-viewer}
rules:
- {apiGroups: [resource.k8s.io], resources: [resourceslices, deviceclasses, devicetaintrules], verbs: [get, list]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [tranche-recent-sizes], verbs: [get]}
---
# Whoever has the role view in a namespace can read what its pods have and use.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tranche-aggregate-to-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
- {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates], verbs: [get, list, watch]}
- {apiGroups: [tranche.dev], resources: [learnedsizes], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tranche-aggregate-to-edit
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
- {apiGroups: [tranche.dev], resources: [learnedsizes], verbs: [delete]}
---
# Not bound to anyone. It is all that `plan` and `usage` need, and shows the pods of all namespaces.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: tranche-reader}
rules:
- apiGroups: [resource.k8s.io]
  resources: [resourceslices, deviceclasses, devicetaintrules, resourceclaims, resourceclaimtemplates]
  verbs: [list]
- apiGroups: [""]
  resources:
  - limitranges
  - namespaces
  - nodes
  - persistentvolumeclaims
  - persistentvolumes
  - pods
  - replicationcontrollers
  - resourcequotas
  - services
  verbs: [list]
- {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [list]}
- {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [list]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
- {apiGroups: [scheduling.k8s.io], resources: [podgroups, priorityclasses], verbs: [list]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list]}
- {apiGroups: [tranche.dev], resources: [learnedsizes], verbs: [list]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [tranche-recent-sizes], verbs: [get]}
- apiGroups: [""]
  resources: [services/proxy]
  verbs: [get]
  resourceNames:
  - prometheus-operated:9090
  - prometheus-server:80
  - prometheus-k8s:9090
  - prometheus:9090
  {{- with .Values.monitoring.prometheusService }}
  - {{ toJson . }}
  {{- end }}
---
# It lets a token read metrics and status on port 9421.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: tranche-metrics}
rules:
- {nonResourceURLs: [/metrics, /v1/status], verbs: [get]}
---
# Not bound to anyone. It lets `kubectl tranche` ask the drivers what is in use.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: tranche-status, namespace: {{ .Release.Namespace }}}
rules:
- {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
