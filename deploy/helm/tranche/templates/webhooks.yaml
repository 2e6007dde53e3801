{{- /*
This file registers the controller's admission webhooks. The mutating ones translate GPU limits into
claims and advise on placement. The validating ones check claims, classes, pods and budgets, and
guard the uninstall.

The match conditions keep every object that does not concern Tranche away from the controller.
*/ -}}

{{- /*
The settings that all the webhooks share. The argument holds the release's namespace, and the path
of the controller's handler.
*/}}
{{- define "tranche.webhook" -}}
admissionReviewVersions: [v1]
timeoutSeconds: {{ eq .path "budget" | ternary 15 5 }}
clientConfig:
  service:
    name: tranche-controller
    namespace: {{ .namespace }}
    path: /{{ .path }}
{{- end }}

{{- /*
A CEL expression for whether the pod or pod template t asks for a GPU in a form that the controller
translates. While translate.replicas is 0, a whole number of nvidia.com/gpu is left to the device
plugin. The regular expression then matches only a fraction, such as 500m or 0.5.
*/}}
{{- define "tranche.asksForGpu" -}}
t.?metadata.?annotations.orValue({}).exists(k, k in ['gpu-fraction', 'gpu-memory']) ||
(t.spec.containers + t.spec.?initContainers.orValue([])).exists(c,
  [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(r, r.exists(k,
    k.startsWith('tranche.dev/') || k in ['nvidia.com/gpumem', 'nvidia.com/gpumem-percentage', 'nvidia.com/gpucores'] ||
    (k == 'nvidia.com/gpu' {{- if not (int .Values.translate.replicas) }} && string(r[k]).matches('[mun.]|e-'){{ end }}))))
{{- end }}

{{- /* A namespace can opt out of translation with a label. */}}
{{- define "tranche.translatedNamespaces" -}}
namespaceSelector:
  matchExpressions:
  - {key: tranche.dev/translate, operator: NotIn, values: ["false", "off"]}
{{- end }}

{{- /*
Matches a claim or a claim template that has a config for the driver, names one of Tranche's
classes, or asks for one of its capacities. With anyClass, it matches every one that has a request.
*/}}
{{- define "tranche.claimConditions" -}}
matchConditions:
- name: concerns-tranche
  expression: >-
    [(has(object.spec.spec) ? object.spec.spec : object.spec).?devices.orValue({})].exists(d,
    d.?config.orValue([]).exists(c, c.?opaque.driver.orValue('') == 'gpu.tranche.dev') ||
    d.?requests.orValue([]).exists(r,
    (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([])).exists(a,
    a.deviceClassName.contains('tranche') ||
    a.?capacity.?requests.orValue({}).exists(k, k in ['memory', 'smPercent'])
    {{- if .anyClass }} || true{{ end }})))
{{- end }}

{{- $translate := dict "namespace" .Release.Namespace "path" "translate" }}
{{- $place := dict "namespace" .Release.Namespace "path" "place" }}
{{- $validate := dict "namespace" .Release.Namespace "path" "validate" }}
{{- $budget := dict "namespace" .Release.Namespace "path" "budget" }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: tranche}
webhooks:
{{- if include "tranche.on" .Values.translate.enabled }}
# This one fails closed, because a pod that is not translated would start without its GPU.
- name: translate-pods.tranche.dev
  {{- include "tranche.webhook" $translate | nindent 2 }}
  {{- include "tranche.translatedNamespaces" . | nindent 2 }}
  failurePolicy: Fail
  sideEffects: None
  reinvocationPolicy: IfNeeded
  rules:
  - apiGroups: [""]
    apiVersions: [v1]
    operations: [CREATE]
    resources: [pods]
  matchConditions:
  - name: asks-for-a-gpu
    expression: |-
      [object].exists(t,
      {{- include "tranche.asksForGpu" . | nindent 6 }})
- name: translate-workloads.tranche.dev
  {{- include "tranche.webhook" $translate | nindent 2 }}
  {{- include "tranche.translatedNamespaces" . | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - apiGroups: [apps]
    apiVersions: [v1]
    operations: [CREATE, UPDATE]
    resources: [deployments, statefulsets, daemonsets, replicasets]
  - apiGroups: [batch]
    apiVersions: [v1]
    operations: [CREATE, UPDATE]
    resources: [jobs, cronjobs]
  matchConditions:
  - name: asks-for-a-gpu
    expression: |-
      [has(object.spec.jobTemplate) ? object.spec.jobTemplate.spec.template : object.spec.template].exists(t,
      {{- include "tranche.asksForGpu" . | nindent 6 }})
{{- end }}
- name: place.tranche.dev
  {{- include "tranche.webhook" $place | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - apiGroups: [""]
    apiVersions: [v1]
    operations: [CREATE]
    resources: [pods]
  matchConditions:
  - name: has-claims
    expression: has(object.spec.resourceClaims)
  {{- if eq (include "tranche.word" .Values.placement) "off" }}
  # With placement off, only a pod that asks for advice gets it.
  - name: asks-for-advice
    expression: "'tranche.dev/placement' in object.metadata.?annotations.orValue({})"
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: tranche}
webhooks:
- name: claims.tranche.dev
  {{- include "tranche.webhook" $validate | nindent 2 }}
  {{- include "tranche.claimConditions" (dict "anyClass" false) | nindent 2 }}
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
  rules:
  - apiGroups: [resource.k8s.io]
    apiVersions: [v1]
    operations: [CREATE, UPDATE]
    resources: [deviceclasses]
  matchConditions:
  - name: concerns-tranche
    expression: >-
      object.spec.?selectors.orValue([]).exists(s, s.cel.expression.contains('gpu.tranche.dev')) ||
      object.spec.?config.orValue([]).exists(c, c.?opaque.driver.orValue('') == 'gpu.tranche.dev')
- name: pods.tranche.dev
  {{- include "tranche.webhook" $validate | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - apiGroups: [""]
    apiVersions: [v1]
    operations: [CREATE]
    resources: [pods]
  matchConditions:
  - name: has-claims
    expression: has(object.spec.resourceClaims)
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
Budgets have two webhooks. In a namespace labelled tranche.dev/budget=strict, a claim is refused
while the controller is down. In any other namespace it is let through.
*/}}
{{- range $strict := list false true }}
- name: {{ ternary "strict-budgets" "budgets" $strict }}.tranche.dev
  {{- include "tranche.webhook" $budget | nindent 2 }}
  {{- /* A class with any name can select Tranche's GPUs, so strict budgets see all claims. */}}
  {{- include "tranche.claimConditions" (dict "anyClass" $strict) | nindent 2 }}
  failurePolicy: {{ ternary "Fail" "Ignore" $strict }}
  sideEffects: NoneOnDryRun
  namespaceSelector:
    matchExpressions:
    - {key: tranche.dev/budget, operator: {{ ternary "In" "NotIn" $strict }}, values: [strict]}
  rules:
  - apiGroups: [resource.k8s.io]
    apiVersions: [v1]
    operations: [CREATE]
    resources: [resourceclaims]
{{- end }}
