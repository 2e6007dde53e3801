{{- /* The match conditions keep every object that does not concern Tranche away from the controller. */}}

{{- define "tranche.webhook" -}}
admissionReviewVersions: [v1]
timeoutSeconds: {{ eq (index . 1) "budget" | ternary 15 5 }}
clientConfig:
  service: {name: tranche-controller, namespace: {{ index . 0 }}, path: /{{ index . 1 }}}
{{- end }}

{{- /* Whether the pod or pod template `t` has a line to translate. */}}
{{- define "tranche.asks" -}}
t.?metadata.?annotations.orValue({}).exists(k, k in ['gpu-fraction', 'gpu-memory']) ||
(t.spec.containers + t.spec.?initContainers.orValue([])).exists(c,
  [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(r, r.exists(k,
    k.startsWith('tranche.dev/') || k in ['nvidia.com/gpumem', 'nvidia.com/gpumem-percentage', 'nvidia.com/gpucores'] ||
    (k == 'nvidia.com/gpu' {{- if not (int .Values.translate.replicas) }} && string(r[k]).matches('[mun.]|e-'){{ end }}))))
{{- end }}

{{- define "tranche.translated" -}}
namespaceSelector:
  matchExpressions:
  - {key: tranche.dev/translate, operator: NotIn, values: ["false", "off"]}
{{- end }}

{{- define "tranche.claims" -}}
matchConditions:
- name: concerns-tranche
  expression: >-
    [(has(object.spec.spec) ? object.spec.spec : object.spec).?devices.orValue({})].exists(d,
    d.?config.orValue([]).exists(c, c.?opaque.driver.orValue('') == 'gpu.tranche.dev') ||
    d.?requests.orValue([]).exists(r, (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([])).exists(a,
    a.deviceClassName.contains('tranche') || a.?capacity.?requests.orValue({}).exists(k, k in ['memory', 'smPercent']){{ . }})))
{{- end }}

{{- $namespace := .Release.Namespace }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: tranche}
webhooks:
{{- if include "tranche.on" .Values.translate.enabled }}
# Fail, because the pod would otherwise start without its GPU.
- name: translate-pods.tranche.dev
  {{- include "tranche.webhook" (list $namespace "translate") | nindent 2 }}
  {{- include "tranche.translated" . | nindent 2 }}
  failurePolicy: Fail
  sideEffects: None
  reinvocationPolicy: IfNeeded
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: asks-for-a-gpu
    expression: |-
      [object].exists(t,
      {{- include "tranche.asks" . | nindent 6 }})
- name: translate-workloads.tranche.dev
  {{- include "tranche.webhook" (list $namespace "translate") | nindent 2 }}
  {{- include "tranche.translated" . | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets, replicasets]}
  - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
  matchConditions:
  - name: asks-for-a-gpu
    expression: |-
      [has(object.spec.jobTemplate) ? object.spec.jobTemplate.spec.template : object.spec.template].exists(t,
      {{- include "tranche.asks" . | nindent 6 }})
{{- end }}
- name: place.tranche.dev
  {{- include "tranche.webhook" (list $namespace "place") | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: has-claims
    expression: has(object.spec.resourceClaims)
  {{- if eq (include "tranche.word" .Values.placement) "off" }}
  - name: asks-for-advice
    expression: "'tranche.dev/placement' in object.metadata.?annotations.orValue({})"
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: tranche}
webhooks:
- name: claims.tranche.dev
  {{- include "tranche.webhook" (list $namespace "validate") | nindent 2 }}
  {{- include "tranche.claims" "" | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaims, resourceclaimtemplates]}
- name: classes.tranche.dev
  {{- include "tranche.webhook" (list $namespace "validate") | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deviceclasses]}
  matchConditions:
  - name: concerns-tranche
    expression: >-
      object.spec.?selectors.orValue([]).exists(s, s.cel.expression.contains('gpu.tranche.dev')) ||
      object.spec.?config.orValue([]).exists(c, c.?opaque.driver.orValue('') == 'gpu.tranche.dev')
- name: pods.tranche.dev
  {{- include "tranche.webhook" (list $namespace "validate") | nindent 2 }}
  failurePolicy: Ignore
  sideEffects: None
  rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: has-claims
    expression: has(object.spec.resourceClaims)
{{- range $strict := list false true }}
- name: {{ ternary "strict-budgets" "budgets" $strict }}.tranche.dev
  {{- include "tranche.webhook" (list $namespace "budget") | nindent 2 }}
  {{- /* Where budgets are strict, a class with any name may be a way to our GPUs. */}}
  {{- include "tranche.claims" (ternary " || true" "" $strict) | nindent 2 }}
  failurePolicy: {{ ternary "Fail" "Ignore" $strict }}
  sideEffects: NoneOnDryRun
  namespaceSelector:
    matchExpressions:
    - {key: tranche.dev/budget, operator: {{ ternary "In" "NotIn" $strict }}, values: [strict]}
  rules:
  - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaims]}
{{- end }}
