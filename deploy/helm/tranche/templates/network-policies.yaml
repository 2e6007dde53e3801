{{- /*
This file limits the traffic of the driver, the controller and the keeper. The API server's address
differs between clusters, so its traffic is told apart only by the port.
*/ -}}

{{- $policy := .Values.networkPolicy | default dict }}
{{- if include "tranche.on" $policy.enabled }}
{{- range $component := list "driver" "controller" "mps" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tranche-{{ $component }}
  namespace: {{ $.Release.Namespace }}
spec:
  podSelector:
    matchLabels: {{- include "tranche.selector" $component | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- /* The keeper needs no network. */}}
  {{- if ne $component "mps" }}
  ingress:
  - ports: [{port: http}, {port: https}]
    {{- with $policy.metricsFrom }}
    from: {{ toJson . }}
    {{- end }}
  {{- if eq $component "controller" }}
  - ports: [{port: webhook}]
  {{- end }}
  egress:
  - ports:
    # Some platforms give pods a host name for the API server.
    - {port: 53, protocol: UDP}
    - {port: 53, protocol: TCP}
    {{- range $policy.apiServerPorts | default (list 443 6443) }}
    - {port: {{ int . }}}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
