{{- define "tranche.checks" -}}
{{- if semverCompare "<1.34.0-0" .Capabilities.KubeVersion.Version }}
{{- fail (printf "Tranche needs Kubernetes 1.34 or later, the first to serve resource.k8s.io/v1; this cluster runs %s" .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- end }}
