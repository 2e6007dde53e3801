{{- /*
This file holds the fragments that several templates share.

The objects have fixed names, without the release's name. A cluster has only one driver called
gpu.tranche.dev, so it can have only one release.
*/ -}}

{{- /* The labels that select the pods of a component. The argument is its name. */}}
{{- define "tranche.selector" -}}
app.kubernetes.io/name: tranche
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- /* An image's full name. The arguments are its values and the chart. */}}
{{- define "tranche.imageName" -}}
{{- $image := first . }}
{{- $name := printf "%s:%s" $image.repository ($image.tag | default (last .).AppVersion | toString) }}
{{- list $name $image.digest | compact | join "@" | quote }}
{{- end }}

{{- /* The image of the driver, the keeper and the controller. */}}
{{- define "tranche.image" -}}
image: {{ include "tranche.imageName" (list .Values.image .Chart) }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- /*
A pod's labels or annotations, as JSON. The arguments are the user's and the chart's own, which win.
Kubernetes takes only text, and YAML reads a bare 9420 or true as something else.
*/}}
{{- define "tranche.withUsers" -}}
{{- $all := dict }}
{{- range $key, $value := first . }}
{{- $_ := set $all $key (kindIs "string" $value | ternary $value (toJson $value)) }}
{{- end }}
{{- toJson (mergeOverwrite $all (last .)) }}
{{- end }}

{{- /* A pod's metadata. The arguments are the values, and the pod's own labels and annotations. */}}
{{- define "tranche.podMetadata" -}}
labels: {{ include "tranche.withUsers" (list (first .).podLabels (index . 1)) }}
annotations: {{ include "tranche.withUsers" (list (first .).podAnnotations (index . 2)) }}
{{- end }}

{{- /*
The annotations of the driver and the keeper. Cluster Autoscaler would otherwise evict them together
with their tenants, which then could not end.
*/}}
{{- define "tranche.outlastTenants" -}}
cluster-autoscaler.kubernetes.io/enable-ds-eviction: "false"
{{- end }}

{{- /* The items of a command that set up its log. */}}
{{- define "tranche.logFlags" -}}
{{- $log := .Values.log | default dict -}}
- --log-level={{ $log.level | default "info" }}
- --log-format={{ $log.format | default "text" }}
{{- end }}

{{- /* Renders "true" if the argument is true, with or without quotes, and otherwise nothing. */}}
{{- define "tranche.on" -}}
{{ if eq (toString .) "true" }}true{{ end }}
{{- end }}

{{- /* Renders "true" if Tranche takes the place of NVIDIA's device plugin. */}}
{{- define "tranche.replacesPlugin" -}}
{{ if int .Values.translate.replicas }}{{ include "tranche.on" .Values.translate.enabled }}{{ end }}
{{- end }}

{{- /* These two render "true" or nothing. A release may lack their values after --reuse-values. */}}
{{- define "tranche.hasStandIns" -}}
{{ include "tranche.on" (.Values.autoscaling | default dict).standIns }}
{{- end }}

{{- define "tranche.taintsFreeGpus" -}}
{{ if ne (toString .Values.taintFreeGpus) "false" }}true{{ end }}
{{- end }}

{{- /* YAML reads a bare on or off as true or false. This turns it back into the word. */}}
{{- define "tranche.word" -}}
{{ if kindIs "bool" . }}{{ ternary "on" "off" . }}{{ else }}{{ . }}{{ end }}
{{- end }}

{{- /*
The driver's configuration file. The last line takes the quotes off numbers and flags, so that a
value gives the same text with and without them. The text is hashed, and any change to it restarts
the drivers.
*/}}
{{- define "tranche.driverConfig" -}}
{{- $config := deepCopy .Values.driver.config }}
{{- $_ := set $config.watchdog "mode" (include "tranche.word" $config.watchdog.mode) }}
{{- if hasKey $config "shim" }}
{{- $_ := set $config "shim" (include "tranche.word" $config.shim) }}
{{- end }}
{{- if gt (int .Values.translate.replicas) 1 }}
{{- $_ := set $config "replicas" (int .Values.translate.replicas) }}
{{- end }}
{{- if .Values.simulator.pools }}
{{- $_ := set $config "fallbackRoot" "/var/lib/tranche-sim" }}
{{- end }}
{{- $flags := "allowTimesliceClaims|cgroupLimits|exclude|trustedTenants" }}
{{- $numbers := "mpsProtocol|graceSeconds|recoverSeconds|maxMemoryRatio|maxSmRatio|shares|gpu" }}
{{- $keyOrListItem := printf "(?:- )?(?:(?:%s|%s): |- )" $flags $numbers }}
{{- $quotedValue := printf `(?m)^( *%s)"([0-9]+|true|false)"$` $keyOrListItem }}
{{- regexReplaceAll $quotedValue (toYaml $config) "${1}${2}" }}
{{- end }}

{{- /* The given node selector, limited to Linux nodes unless it names an operating system. */}}
{{- define "tranche.onLinux" -}}
{{ toJson (merge (dict) . (dict "kubernetes.io/os" "linux")) }}
{{- end }}

{{- /*
The pod settings that the driver and the keeper share. They need hostPID because NVML and MPS name
processes by their PIDs on the host.
*/}}
{{- define "tranche.onGpuNodes" -}}
hostPID: true
priorityClassName: {{ .Values.priorityClassName | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ include "tranche.onLinux" .Values.nodeSelector }}
{{- with .Values.affinity }}
affinity: {{ toJson . }}
{{- else }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
      - matchExpressions:
        - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
        - {key: type, operator: NotIn, values: [virtual-kubelet]}
{{- end }}
tolerations: {{ include "tranche.withOldTaint" .Values.tolerations }}
{{- end }}

{{- /* The given tolerations, and one for the taint with which 0.2.0 may have closed a node. */}}
{{- define "tranche.withOldTaint" -}}
{{ append (. | default list) (dict "key" "status-taint.cluster-autoscaler.kubernetes.io/tranche-preemption" "operator" "Exists") | toJson }}
{{- end }}

{{- /*
The controller's tolerations. Tolerating every taint would put it back on a node that is being
drained. So it tolerates an administrator's taints only if each node that it could use has one.
*/}}
{{- define "tranche.controllerTolerations" -}}
{{- $tolerations := .Values.controller.tolerations | default list }}
{{- $known := list }}
{{- range $tolerations }}{{ $known = append $known .key }}{{ end }}
{{- $selector := include "tranche.onLinux" .Values.controller.nodeSelector | fromJson }}
{{- $isAnyOpen := false }}
{{- $needed := list }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- $labels := .metadata.labels | default dict }}
{{- $isSelected := true }}
{{- range $key, $value := $selector }}{{ if ne (get $labels $key) (toString $value) }}{{ $isSelected = false }}{{ end }}{{ end }}
{{- $keys := list }}
{{- range (.spec | default dict).taints }}
{{- if and (ne .effect "PreferNoSchedule") (not (has .key $known)) (not (regexMatch "^(node[.]|ToBeDeleted|karpenter[.]sh/|status-taint[.])" .key)) }}
{{- $keys = append $keys .key }}
{{- end }}
{{- end }}
{{- if $isSelected }}
{{- $isAnyOpen = or $isAnyOpen (not $keys) }}
{{- $needed = concat $needed $keys }}
{{- end }}
{{- end }}
{{- if not $isAnyOpen }}
{{- range $needed | uniq | sortAlpha }}{{ $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}{{ end }}
{{- end }}
{{- include "tranche.withOldTaint" $tolerations }}
{{- end }}

{{- /* The security context of a container that only talks to the API server. */}}
{{- define "tranche.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- /* Whether the controller shows pods to the admission policies before it translates them. */}}
{{- define "tranche.checksPolicies" -}}
{{- if include "tranche.on" .Values.translate.enabled }}{{ include "tranche.on" (dig "checkPolicies" true .Values.translate) }}{{ end }}
{{- end }}
