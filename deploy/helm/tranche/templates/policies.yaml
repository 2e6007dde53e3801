{{- /*
This file defines the admission policies. The API server enforces them itself, so they hold even
while the controller is down.

tranche-claims refuses claims that would stall or crash the scheduler. tranche-own-node lets each
driver write only what belongs to its own node. tranche-untranslated refuses a pod that would take
a resource which Tranche advertises, and so start without a GPU. tranche-budgets refuses a claim
that no controller has seen, in a namespace that has a budget. tranche-dry-runs lets the controller
store no pod outside its own namespace, and tranche-gpu-order lets it change only the order of a
slice's devices.
*/ -}}

apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: tranche-claims}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [resource.k8s.io]
      apiVersions: [v1]
      operations: [CREATE]
      resources: [resourceclaims, resourceclaimtemplates]
  variables:
  # A ResourceClaimTemplate has the claim's spec one level further down.
  - name: devices
    expression: >-
      (request.resource.resource == 'resourceclaims' ?
      object.spec : object.spec.spec).?devices.orValue({})
  # For each request, the list of its alternatives.
  - name: requests
    expression: >-
      {{ include "tranche.requestsOf" "variables.devices" }}.map(r,
      has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([]))
  # The most Tranche devices that the claim can get. A count is capped at 1000, so that the sum
  # cannot overflow.
  - name: ours
    expression: >-
      variables.requests.map(r, (r.filter(a, a.deviceClassName.endsWith('.gpu.tranche.dev'))
      .map(a, int(a.?count.orValue(1) > 1000 ? 1000 : a.?count.orValue(1))) + [0]).max()).sum()
  validations:
  {{- if semverCompare "<1.36.0-0" .Capabilities.KubeVersion.Version }}
  # The controller writes the request on-each-gpu once the cluster has been upgraded to 1.36.
  - expression: >-
      {{ include "tranche.requestsOf" "variables.devices" }}.exists(r, r.name == 'on-each-gpu') ||
      variables.requests.all(r, r.all(a,
      a.deviceClassName != 'shared.gpu.tranche.dev' || a.?count.orValue(1) <= 1))
    message: >-
      count above 1 on shared.gpu.tranche.dev can give the same GPU twice before Kubernetes 1.36;
      write one request for each share, or use exclusive.gpu.tranche.dev for whole GPUs
  {{- end }}
  - expression: "variables.ours <= {{ int .Values.maxDevicesPerClaim }}"
    messageExpression: >-
      'the claim asks for ' + string(variables.ours) + ' Tranche devices,
      and the most is {{ int .Values.maxDevicesPerClaim }};
      ask for fewer, or raise the chart value maxDevicesPerClaim'
  {{- if semverCompare "<1.35.0-0" .Capabilities.KubeVersion.Version }}
  - expression: >-
      variables.requests.all(r, r.all(a,
      a.?count.orValue(1) <= 8 || !a.?capacity.?requests.?memory.hasValue()))
    message: >-
      count above 8 on a request that names memory can crash the Kubernetes 1.34 scheduler;
      write several requests with a count of 8 or less
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: tranche-own-node}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [resource.k8s.io]
      apiVersions: [v1]
      operations: [CREATE, UPDATE, DELETE]
      resources: [resourceslices, resourceclaims/status]
  matchConditions:
  - name: driver
    expression: >-
      request.userInfo.username ==
      'system:serviceaccount:{{ .Release.Namespace }}:tranche-driver'
  variables:
  # The API server takes the node's name from the service account token of the driver's pod.
  - name: node
    expression: "request.userInfo.extra[?'authentication.kubernetes.io/node-name'][0].orValue('')"
  validations:
  - expression: >-
      request.resource.resource != 'resourceslices' || [object, oldObject].all(s, s == null ||
      (s.spec.driver == 'gpu.tranche.dev' && s.spec.?nodeName.orValue('-') == variables.node))
    message: the driver may write only its own node's slices
  - expression: >-
      request.resource.resource == 'resourceslices' ||
      (object.status.?allocation == oldObject.status.?allocation &&
      object.status.?reservedFor == oldObject.status.?reservedFor &&
      object.status.?allocation.?devices.?results.orValue([]).exists(r,
      r.driver == 'gpu.tranche.dev' && r.pool == variables.node))
    message: the driver may write only the device status of claims on its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: tranche-budgets}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  matchConstraints:
    namespaceSelector: {{ include "tranche.byBudgetLabel" (list "NotIn" "strict" "best-effort") }}
    resourceRules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaims]}
  validations:
  - expression: >-
      'tranche.dev/has-budget' in object.metadata.?annotations.orValue({}) ||
      has(params.spec.scopes) || has(params.spec.scopeSelector) ||
      !params.spec.?hard.orValue({}).exists(k,
      k.matches('^requests[.]tranche[.]dev/(gpu-memory|sm-percent|whole-gpus)$'))
    messageExpression: >-
      'the quota ' + params.metadata.name + ' sets a GPU budget, and no Tranche controller has
      answered to check it; try again, or label the namespace tranche.dev/budget=best-effort'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: tranche-budgets}
spec:
  policyName: tranche-budgets
  validationActions: [Deny]
  # These are all quotas of the claim's namespace.
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: tranche-gpu-order}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceslices]}
  matchConditions:
  - name: controller
    expression: >-
      request.userInfo.username ==
      'system:serviceaccount:{{ .Release.Namespace }}:tranche-controller'
  validations:
  # Kubernetes itself refuses a repeated name, and a change of the driver, the node or the pool's name.
  - expression: >-
      object.spec.driver == 'gpu.tranche.dev' && object.spec.pool == oldObject.spec.pool &&
      object.metadata.?annotations == oldObject.metadata.?annotations &&
      size(object.spec.devices) == size(oldObject.spec.devices) &&
      object.spec.devices.all(d, oldObject.spec.devices.exists(o, o.name == d.name && o == d))
    message: the controller may change only the order of Tranche's devices
{{- $policies := list "claims" "own-node" "gpu-order" }}
{{- if include "tranche.replacesPlugin" . }}
{{- $policies = append $policies "untranslated" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: tranche-untranslated}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: is-no-dry-run-of-the-controller
    expression: >-
      !request.?dryRun.orValue(false) ||
      request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:tranche-controller'
  - name: has-a-gpu-limit-without-a-claim
    expression: >-
      (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
      !c.?resources.?claims.orValue([]).exists(claim, claim.name.startsWith('tranche-gpu-')) &&
      [c.?resources.?limits.orValue({})].exists(r, r.exists(k, {{ include "tranche.isPluginResource" . }})))
  validations:
  - expression: >-
      object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution
      .?nodeSelectorTerms.orValue([]).exists(term, term.?matchExpressions.orValue([]).exists(e,
      e.key == 'tranche.dev/gpu-node' && e.operator == 'DoesNotExist'))
    message: >-
      the pod's GPU limit was not translated, probably because a later webhook added it, so the pod
      would start without a GPU; write the limit in the manifest, or give that webhook's
      configuration a name that sorts before tranche
{{- end }}
{{- if include "tranche.checksPolicies" . }}
{{- $policies = append $policies "dry-runs" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: tranche-dry-runs}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: controller
    expression: >-
      request.userInfo.username ==
      'system:serviceaccount:{{ .Release.Namespace }}:tranche-controller'
  validations:
  - expression: >-
      request.?dryRun.orValue(false)
      {{- if include "tranche.hasStandIns" . }} || request.namespace == '{{ .Release.Namespace }}'{{ end }}
    message: the controller may create users' pods only in a dry run
{{- end }}
{{- range $policies }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: tranche-{{ . }}}
spec:
  policyName: tranche-{{ . }}
  validationActions: [Deny]
{{- end }}
