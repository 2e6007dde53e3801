{{- /*
This file defines the two jobs that run around helm uninstall.

check-unused runs first. It stops the uninstall while claims hold GPUs, because their pods could
never end without the driver. clean-up runs last, and removes the objects that Helm does not own.
*/ -}}

{{- /* The metadata of the objects that give both jobs their rights. */}}
{{- define "tranche.uninstallMetadata" -}}
name: tranche-uninstall
annotations:
  helm.sh/hook: pre-delete,post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "tranche.uninstallMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "tranche.uninstallMetadata" . | nindent 2 }}
rules:
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [list]
- apiGroups: [resource.k8s.io]
  resources: [resourceslices, resourceclaimtemplates]
  verbs: [list, delete]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, patch]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [tranche-controller]
  verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "tranche.uninstallMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tranche-uninstall}
subjects:
- kind: ServiceAccount
  name: tranche-uninstall
  namespace: {{ .Release.Namespace }}
{{- range $hook, $command := dict "pre-delete" "check-unused" "post-delete" "clean-up" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tranche-{{ $command }}
  namespace: {{ $.Release.Namespace }}
  annotations:
    helm.sh/hook: {{ $hook }}
    # The job starts after its service account and its rights have been created.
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
      nodeSelector: {{ include "tranche.onLinux" $.Values.controller.nodeSelector }}
      tolerations: {{ toJson $.Values.controller.tolerations }}
      containers:
      - name: {{ $command }}
        {{- include "tranche.image" $ | nindent 8 }}
        command: [tranche-controller, {{ $command }}]
        securityContext: {{- include "tranche.unprivileged" $ | nindent 10 }}
{{- end }}
