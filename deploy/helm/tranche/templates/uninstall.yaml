{{- /*
Before: refuses while claims hold GPUs, since their pods could never end without the driver.
After: removes what Helm does not own.
*/}}
{{- define "tranche.hook" -}}
name: tranche-uninstall
annotations:
  helm.sh/hook: pre-delete,post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "tranche.hook" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "tranche.hook" . | nindent 2 }}
rules:
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices, resourceclaimtemplates], verbs: [list, delete]}
- {apiGroups: [""], resources: [pods], verbs: [list, patch]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [tranche-controller], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "tranche.hook" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tranche-uninstall}
subjects: [{kind: ServiceAccount, name: tranche-uninstall, namespace: {{ .Release.Namespace }}}]
{{- range $hook, $command := dict "pre-delete" "check-unused" "post-delete" "clean-up" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tranche-{{ $command }}
  namespace: {{ $.Release.Namespace }}
  annotations:
    helm.sh/hook: {{ $hook }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: tranche-uninstall
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ toJson (merge (dict) $.Values.controller.nodeSelector (dict "kubernetes.io/os" "linux")) }}
      tolerations: {{ toJson $.Values.controller.tolerations }}
      containers:
      - name: {{ $command }}
        {{- include "tranche.image" $ | nindent 8 }}
        command: [tranche-controller, {{ $command }}]
        securityContext: {{- include "tranche.unprivileged" $ | nindent 10 }}
{{- end }}
