{{- /*
This file registers the controller's admission webhooks. The mutating ones translate GPU limits into
claims and advise on placement. The validating ones check claims, classes, pods, quotas, budgets
and allocations, and guard the uninstall.

The match conditions keep objects that do not concern Tranche away from the controller. Only the
webhooks for budgets see every new claim.
*/ -}}

{{- $translate := dict "namespace" .Release.Namespace "path" "translate" }}
{{- $place := dict "namespace" .Release.Namespace "path" "place" }}
{{- $validate := dict "namespace" .Release.Namespace "path" "validate" }}
{{- $sort := dict "namespace" .Release.Namespace "path" "sort" }}
{{- $budget := dict "namespace" .Release.Namespace "path" "budget" }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {{ include "tranche.webhooksMetadata" . }}
webhooks:
{{- if include "tranche.on" .Values.translate.enabled }}
# This one fails closed, because a pod that is not translated would start without its GPU.
- name: translate-pods.tranche.dev
  {{- include "tranche.webhook" $translate | nindent 2 }}
  {{- include "tranche.translatedNamespaces" . | nindent 2 }}
  failurePolicy: Fail
  sideEffects: NoneOnDryRun
  reinvocationPolicy: IfNeeded
  {{- include "tranche.newPods" . | nindent 2 }}
  matchConditions:
  {{- include "tranche.isNotFromController" . | nindent 2 }}
  - name: asks-for-a-gpu
    expression: |-
      [object].exists(t,
      {{- include "tranche.asksForGpu" . | nindent 6 }})
# Applying a pod's manifest again would bring back the lines that translation has replaced. A
# resize gets a warning, because Kubernetes' own refusal does not name the cause.
- name: reapply-pods.tranche.dev
  {{- include "tranche.webhook" $translate | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/resize]}
  matchConditions:
  - name: is-translated
    expression: "'tranche.dev/requests' in oldObject.metadata.?annotations.orValue({})"
  - name: undoes-it
    expression: >-
      object.spec.containers != oldObject.spec.containers ||
      object.spec.?initContainers != oldObject.spec.?initContainers ||
      object.spec.?tolerations != oldObject.spec.?tolerations ||
      object.spec.?schedulerName != oldObject.spec.?schedulerName ||
      object.spec.?runtimeClassName != oldObject.spec.?runtimeClassName
- name: translate-workloads.tranche.dev
  {{- include "tranche.webhook" $translate | nindent 2 }}
  {{- include "tranche.translatedNamespaces" . | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  {{- include "tranche.workloads" . | nindent 2 }}
  matchConditions:
  - name: asks-for-a-gpu
    expression: |-
      {{ include "tranche.withPodTemplate" . }}
      {{- include "tranche.asksForGpu" . | nindent 6 }})
{{- end }}
{{- if include "tranche.replacesPlugin" . }}
# A pod that is not translated must not take the resources that Tranche's nodes advertise.
- name: avoid-nodes.tranche.dev
  {{- include "tranche.webhook" (dict "namespace" .Release.Namespace "path" "avoid") | nindent 2 }}
  {{- include "tranche.newPods" . | nindent 2 }}
  failurePolicy: Fail
  sideEffects: None
  reinvocationPolicy: IfNeeded
  namespaceSelector:
    matchExpressions:
    - {key: tranche.dev/translate, operator: In, values: ["false", "off"]}
  matchConditions:
  - name: asks-the-device-plugin
    expression: |-
      [object].exists(t,
      {{- include "tranche.hasResource" . | nindent 6 }} {{ include "tranche.mayBeAdvertised" . }}))))
{{- end }}
{{- if include "tranche.on" .Values.translate.nvidiaClaims }}
- name: translate-claims.tranche.dev
  {{- include "tranche.webhook" $translate | nindent 2 }}
  {{- include "tranche.translatedNamespaces" . | nindent 2 }}
  failurePolicy: Fail
  sideEffects: None
  rules:
  - apiGroups: [resource.k8s.io]
    apiVersions: [v1]
    operations: [CREATE, UPDATE]
    resources: [resourceclaims, resourceclaimtemplates]
  matchConditions:
  - name: is-for-nvidias-driver
    expression: |-
      {{- include "tranche.hasNvidiaClass" "object" | nindent 6 }}
  # A spec cannot change, so an update is translated only if the stored claim was.
  - name: was-not-stored-so
    expression: |-
      oldObject == null || !
      {{- include "tranche.hasNvidiaClass" "oldObject" | nindent 6 }}
{{- end }}
# The driver could not write the status of a claim whose parameters have spaces or unsorted keys.
- name: sort-claims.tranche.dev
  {{- include "tranche.webhook" $sort | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [resourceclaims]}
  {{- include "tranche.claimConditions" . | nindent 2 }}
  - name: has-a-config
    expression: object.spec.?devices.?config.hasValue()
  # Kubernetes' own programs send a stored spec back as it is.
  - name: is-new-or-is-sent-again
    expression: >-
      oldObject == null || (!request.userInfo.username.startsWith('system:kube-') &&
      !request.userInfo.username.startsWith('system:serviceaccount:kube-system:') &&
      'tranche.dev/sorted-parameters' in oldObject.metadata.?annotations.orValue({}))
- name: sort-classes.tranche.dev
  {{- include "tranche.webhook" $sort | nindent 2 }}
  {{- include "tranche.ourClasses" . | nindent 2 }}
  - name: has-a-config
    expression: has(object.spec.config)
  failurePolicy: Ignore
  sideEffects: None
# See the budgets' validating webhooks below.
- name: mark-budgets.tranche.dev
  {{- include "tranche.webhook" (dict "namespace" .Release.Namespace "path" "mark") | nindent 2 }}
  {{- include "tranche.newClaims" . | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  namespaceSelector: {{ include "tranche.byBudgetLabel" (list "NotIn" "strict" "best-effort") }}
- name: place.tranche.dev
  {{- include "tranche.webhook" $place | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  {{- include "tranche.newPods" . | nindent 2 }}
  matchConditions:
  - name: has-claims-or-a-group
    expression: >-
      has(object.spec.schedulingGroup) || has(object.spec.workloadRef) || (has(object.spec.resourceClaims)
      {{- /* With placement off, only a pod that asks for advice gets it. */}}
      {{- if eq (include "tranche.word" .Values.placement) "off" }} &&
      'tranche.dev/placement' in object.metadata.?annotations.orValue({})
      {{- end }})
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{ include "tranche.webhooksMetadata" . }}
webhooks:
- name: claims.tranche.dev
  {{- include "tranche.webhook" $validate | nindent 2 }}
  {{- include "tranche.claimConditions" . | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - apiGroups: [resource.k8s.io]
    apiVersions: [v1]
    operations: [CREATE]
    resources: [resourceclaims, resourceclaimtemplates]
- name: classes.tranche.dev
  {{- include "tranche.webhook" $validate | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  {{- include "tranche.ourClasses" . | nindent 2 }}
- name: pods.tranche.dev
  {{- include "tranche.webhook" $validate | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: NoneOnDryRun
  {{- include "tranche.newPods" . | nindent 2 }}
  matchConditions:
  {{- include "tranche.isNotFromController" . | nindent 2 }}
  - name: has-claims-or-mentions-gpus
    expression: |-
      has(object.spec.resourceClaims)
      {{- if include "tranche.on" .Values.translate.enabled }} || [object].exists(t,
      {{- include "tranche.mentionsGpus" . | nindent 6 }})
      {{- end }}
{{- if include "tranche.on" .Values.translate.enabled }}
- name: workloads.tranche.dev
  {{- include "tranche.webhook" $validate | nindent 2 }}
  {{- include "tranche.translatedNamespaces" . | nindent 2 }}
  {{- include "tranche.workloads" . | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  matchConditions:
  # A warning about what a controller writes would reach no person.
  - name: has-no-owner
    expression: "!has(object.metadata.ownerReferences)"
  - name: mentions-gpus
    expression: |-
      {{ include "tranche.withPodTemplate" . }}
      {{- include "tranche.mentionsGpus" . | nindent 6 }})
# Kubernetes no longer counts the limits that translation has removed, so this one fails closed.
- name: quotas.tranche.dev
  {{- include "tranche.webhook" (dict "namespace" .Release.Namespace "path" "quota") | nindent 2 }}
  {{- include "tranche.newPods" . | nindent 2 }}
  failurePolicy: Fail
  sideEffects: NoneOnDryRun
  matchConditions:
  {{- include "tranche.isNotFromController" . | nindent 2 }}
  - name: is-translated
    expression: "'tranche.dev/limits' in object.metadata.?annotations.orValue({})"
{{- end }}
{{- if include "tranche.on" .Values.translate.nvidiaClaims }}
- name: claim-quotas.tranche.dev
  {{- include "tranche.webhook" (dict "namespace" .Release.Namespace "path" "quota") | nindent 2 }}
  failurePolicy: Fail
  sideEffects: NoneOnDryRun
  rules:
  - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaims]}
  matchConditions:
  - name: is-translated
    expression: "'tranche.dev/limits' in object.metadata.?annotations.orValue({})"
{{- end }}
- name: quota-keys.tranche.dev
  {{- include "tranche.webhook" $validate | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [resourcequotas]}
  matchConditions:
  - name: mentions-gpus
    expression: object.spec.?hard.orValue({}).exists(k, k.contains('tranche.dev/') || k.contains('nvidia.com/'))
  - name: has-a-new-spec
    expression: oldObject == null || oldObject.spec != object.spec
# It keeps a preemptor's room from its rivals. Plain claims need no controller, so it fails open.
- name: allocations.tranche.dev
  {{- include "tranche.webhook" (dict "namespace" .Release.Namespace "path" "allocation") | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims/status]}
  matchConditions:
  - name: allocates-our-gpus
    expression: >-
      !oldObject.?status.?allocation.hasValue() &&
      object.?status.?allocation.?devices.?results.orValue([]).exists(r, r.driver == 'gpu.tranche.dev')
- name: uninstall.tranche.dev
  {{- include "tranche.webhook" (dict "namespace" .Release.Namespace "path" "uninstall") | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
  rules:
  - apiGroups: [coordination.k8s.io]
    apiVersions: [v1]
    operations: [DELETE]
    resources: [leases]
  matchConditions:
  - name: is-the-guard
    expression: oldObject.metadata.name == 'tranche-uninstall-guard'
{{- /*
Budgets have three webhooks, of which at most one sees a claim. A class with any name can select
Tranche's GPUs, so they see claims of all classes.

No selector can tell whether a namespace has a budget. So the controller marks the claims of such a
namespace, the policy tranche-budgets refuses the unmarked ones, and the marked ones are checked.
*/}}
- name: budgets.tranche.dev
  {{- include "tranche.webhook" $budget | nindent 2 }}
  {{- include "tranche.newClaims" . | nindent 2 }}
  failurePolicy: Fail
  sideEffects: NoneOnDryRun
  namespaceSelector: {{ include "tranche.byBudgetLabel" (list "NotIn" "strict" "best-effort") }}
  matchConditions:
  - name: is-marked
    expression: "'tranche.dev/has-budget' in object.metadata.?annotations.orValue({})"
{{- range $label, $policy := dict "strict" "Fail" "best-effort" "Ignore" }}
- name: {{ $label }}-budgets.tranche.dev
  {{- include "tranche.webhook" $budget | nindent 2 }}
  {{- include "tranche.newClaims" . | nindent 2 }}
  failurePolicy: {{ $policy }}
  sideEffects: NoneOnDryRun
  namespaceSelector: {{ include "tranche.byBudgetLabel" (list "In" $label) }}
{{- end }}
