{{- if include "tranche.on" .Values.criticalPodsQuota }}
apiVersion: v1
kind: ResourceQuota
metadata: {name: tranche-critical-pods, namespace: {{ .Release.Namespace }}}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
    - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
