{{- /*
This file defines the optional objects for monitoring: a ServiceMonitor with a Service for the
drivers and a token, the alert and recording rules, and the Grafana dashboard.
*/ -}}

{{- $labels := merge (dict "app.kubernetes.io/name" "tranche") .Values.monitoring.labels }}
{{- if include "tranche.on" .Values.monitoring.serviceMonitor }}
apiVersion: v1
kind: Service
metadata:
  name: tranche-driver
  namespace: {{ .Release.Namespace }}
  labels: {{- include "tranche.selector" "driver" | nindent 4 }}
spec:
  clusterIP: None
  # The metrics of a driver that is not ready say what is wrong, so it is scraped too.
  publishNotReadyAddresses: true
  selector: {{- include "tranche.selector" "driver" | nindent 4 }}
  ports:
  - {name: http, port: 9420, targetPort: http}
  - {name: https, port: 9421, targetPort: https}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: tranche
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tranche}
  endpoints:
  - port: https
    scheme: https
    # Each pod signs its own certificate, so Prometheus sends a token that is good for little else.
    tlsConfig: {insecureSkipVerify: true}
    authorization:
      credentials: {name: tranche-metrics, key: token}
    # The labels namespace and pod name the tenant, so Prometheus must not overwrite them.
    honorLabels: true
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: tranche-metrics, namespace: {{ .Release.Namespace }}}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: tranche-metrics
  namespace: {{ .Release.Namespace }}
  annotations: {kubernetes.io/service-account.name: tranche-metrics}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: tranche-metrics}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tranche-metrics}
subjects: [{kind: ServiceAccount, name: tranche-metrics, namespace: {{ .Release.Namespace }}}]
{{- end }}
{{- if include "tranche.on" .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: tranche
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if include "tranche.on" .Values.monitoring.dcgmRules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: tranche-dcgm
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec: {{- include "tranche.dcgmRules" . | nindent 2 }}
{{- end }}
{{- if include "tranche.on" .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tranche-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson (merge (dict "grafana_dashboard" "1") $labels) }}
data:
  tranche.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
