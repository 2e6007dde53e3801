{{- /* This file holds the fragments of webhooks.yaml, most of which are CEL. */ -}}

{{- /* AKS would otherwise edit each namespaceSelector, and Helm 4 would then refuse to upgrade. */}}
{{- define "tranche.webhooksMetadata" -}}
{name: tranche, annotations: {admissions.enforcer/disabled: "true"}}
{{- end }}

{{- /*
The settings that all the webhooks share. The argument holds the release's namespace, and the path
of the controller's handler.
*/}}
{{- define "tranche.webhook" -}}
admissionReviewVersions: [v1]
timeoutSeconds: {{ get (dict "budget" 15 "quota" 15 "translate" 10) .path | default 5 }}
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
t.?metadata.?annotations.orValue({}).exists(k, k in ['gpu-fraction', 'gpu-memory', 'gpu-fraction-num-devices']) ||
{{ include "tranche.hasResource" "" }}
    k.startsWith('tranche.dev/') ||
    (k in ['nvidia.com/gpumem', 'nvidia.com/gpumem-percentage', 'nvidia.com/gpucores', 'nvidia.com/priority']) ||
    ({{ include "tranche.isPluginResource" "" }}
    {{- if not (int .Values.translate.replicas) }} && string(r[k]).matches('[mun.]|e-'){{ end }}))))
{{- end }}

{{- /* Opens three calls that go through each resource k in the list r of each container of t. */}}
{{- define "tranche.hasResource" -}}
(t.spec.containers + t.spec.?initContainers.orValue([])).exists(c,
  [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(r, r.exists(k,
{{- end }}

{{- /* A LimitRange may give every container none of a resource, which asks for nothing. */}}
{{- define "tranche.isPluginResource" -}}
k.matches('^nvidia[.]com/(gpu|gpu[.]shared|mig-.*)$') && string(r[k]) != '0'
{{- end }}

{{- /* A LimitRange's minimum can make nodes advertise more than the plugin's resources. */}}
{{- define "tranche.mayBeAdvertised" -}}
k.matches('^(tranche[.]dev/.*|nvidia[.]com/(gpu(|[.]shared|mem|mem-percentage|cores)|priority|mig-.*))$') && string(r[k]) != '0'
{{- end }}

{{- /*
Whether a name in t, or in the metadata around it, may be a near miss of a GPU line, or may be meant
for what Tranche replaces.
*/}}
{{- define "tranche.mentionsGpus" -}}
{{- $pattern := "(?i)gpu|cuda|vram|tranche|nvidia|fraction|hami[.]io|kai[.]sch" -}}
request.namespace != '{{ .Release.Namespace }}' && (
{{- if include "tranche.replacesPlugin" . }}
t.spec.?runtimeClassName.orValue('').startsWith('nvidia') ||
t.spec.?schedulerName.orValue('') in ['hami-scheduler', 'kai-scheduler'] ||
(t.spec.containers + t.spec.?initContainers.orValue([])).exists(c,
  c.?env.orValue([]).exists(e, e.name == 'NVIDIA_VISIBLE_DEVICES')) ||
{{- end }}
[object.metadata.?annotations, object.metadata.?labels, object.spec.?jobTemplate.?metadata.?annotations,
  t.?metadata.?annotations, t.?metadata.?labels].exists(m,
  m.orValue({}).exists(k, k.matches('{{ $pattern }}'))) ||
{{ include "tranche.hasResource" "" }} k.matches('{{ $pattern }}')))))
{{- end }}

{{- /* A match condition that leaves out stand-ins, and the controller's dry runs of users' pods. */}}
{{- define "tranche.isNotFromController" -}}
- name: is-not-from-the-controller
  expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:tranche-controller'
{{- end }}

{{- define "tranche.newPods" -}}
rules:
- {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
{{- end }}

{{- define "tranche.newClaims" -}}
rules:
- {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaims]}
{{- end }}

{{- /* A namespace selector. The argument is a list of an operator and its values. */}}
{{- define "tranche.byBudgetLabel" -}}
{matchExpressions: [{key: tranche.dev/budget, operator: {{ first . }}, values: {{ rest . | toJson }}}]}
{{- end }}

{{- define "tranche.workloads" -}}
rules:
- apiGroups: [apps]
  apiVersions: [v1]
  operations: [CREATE, UPDATE]
  resources: [deployments, statefulsets, daemonsets, replicasets]
- apiGroups: [batch]
  apiVersions: [v1]
  operations: [CREATE, UPDATE]
  resources: [jobs, cronjobs]
{{- end }}

{{- /* Opens a call in which t is a workload's pod template. */}}
{{- define "tranche.withPodTemplate" -}}
[has(object.spec.jobTemplate) ? object.spec.jobTemplate.spec.template : object.spec.template].exists(t,
{{- end }}

{{- /* The requests of a claim's devices. Where there are none, CEL sees null and not a missing field. */}}
{{- define "tranche.requestsOf" -}}
([dyn({{ . }}.?requests.orValue([]))].filter(l, l != null) + [dyn([])])[0]
{{- end }}

{{- /* Whether a claim or a template, which the argument names, has a class of NVIDIA's DRA driver. */}}
{{- define "tranche.hasNvidiaClass" -}}
{{ include "tranche.requestsOf" (printf "(has(%s.spec.spec) ? %s.spec.spec : %s.spec).?devices" . . .) }}.exists(r,
(has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([])).exists(a,
a.deviceClassName in ['gpu.nvidia.com', 'mig.nvidia.com']))
{{- end }}

{{- /* A namespace can opt out of translation with a label. */}}
{{- define "tranche.translatedNamespaces" -}}
namespaceSelector:
  matchExpressions:
  - {key: tranche.dev/translate, operator: NotIn, values: ["false", "off"]}
{{- end }}

{{- /*
Matches a claim or a claim template that has a config for the driver, names one of Tranche's
classes, or asks for one of its capacities.
*/}}
{{- define "tranche.claimConditions" -}}
matchConditions:
- name: concerns-tranche
  expression: >-
    [(has(object.spec.spec) ? object.spec.spec : object.spec).?devices.orValue({})].exists(d,
    d.?config.orValue([]).exists(c, c.?opaque.driver.orValue('') == 'gpu.tranche.dev') ||
    {{ include "tranche.requestsOf" "d" }}.exists(r,
    (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([])).exists(a,
    a.deviceClassName.contains('tranche') ||
    a.?capacity.?requests.orValue({}).exists(k, k in ['memory', 'smPercent']))))
{{- end }}

{{- /* Matches a class that selects or configures the driver's devices. */}}
{{- define "tranche.ourClasses" -}}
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
{{- end }}
