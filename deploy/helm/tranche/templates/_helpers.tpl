{{/* Names are fixed: a cluster has one driver called gpu.tranche.dev, and so one release. */}}

{{- define "tranche.selector" -}}
app.kubernetes.io/name: tranche
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "tranche.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* A flag that may have been written in quotes. */}}
{{- define "tranche.on" -}}
{{ if eq (toString .) "true" }}true{{ end }}
{{- end }}

{{/* A bare `on` or `off` reaches a template as true or false. */}}
{{- define "tranche.word" -}}
{{ if kindIs "bool" . }}{{ ternary "on" "off" . }}{{ else }}{{ . }}{{ end }}
{{- end }}

{{/* The same text for a number or a flag with and without quotes. */}}
{{- define "tranche.driverConfig" -}}
{{- $config := deepCopy .Values.driver.config }}
{{- $_ := set $config.watchdog "mode" (include "tranche.word" $config.watchdog.mode) }}
{{- if hasKey $config "shim" }}
{{- $_ := set $config "shim" (include "tranche.word" $config.shim) }}
{{- end }}
{{- if .Values.simulator.pools }}
{{- $_ := set $config "fallbackRoot" "/var/lib/tranche-sim" }}
{{- end }}
{{- regexReplaceAll "(?m)^( *(?:- )?(?:(?:allowTimesliceClaims|mpsProtocol|cgroupLimits|graceSeconds|recoverSeconds|exclude|shares|gpu): |- ))\"([0-9]+|true|false)\"$" (toYaml $config) "${1}${2}" }}
{{- end }}

{{- define "tranche.onGpuNodes" -}}
hostPID: true
priorityClassName: {{ .Values.priorityClassName | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson (merge (dict) .Values.nodeSelector (dict "kubernetes.io/os" "linux")) }}
affinity: {{ toJson .Values.affinity }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "tranche.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}
