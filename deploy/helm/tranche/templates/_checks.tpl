{{- /*
This file holds the check that stops an install on a version of Kubernetes that is too old.
classes.yaml runs it.
*/ -}}

{{- define "tranche.checks" -}}
{{- $version := .Capabilities.KubeVersion.Version }}
{{- if semverCompare "<1.34.0-0" $version }}
{{- $need := "Tranche needs Kubernetes 1.34 or later, the first to serve resource.k8s.io/v1" }}
{{- fail (printf "%s; this cluster runs %s" $need $version) }}
{{- end }}
{{- end }}
