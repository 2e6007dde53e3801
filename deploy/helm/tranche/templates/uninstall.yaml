{{- /*
This file defines the hooks that run around helm uninstall.

The uninstall has to stop while claims hold GPUs, because their pods could never end without the
driver. The guard does that before Helm has changed anything, and the job check-unused does it if
the controller is down. clean-up runs last, and removes the objects that Helm does not own.
*/ -}}

{{- /* The metadata of the objects that give both jobs their rights. */}}
{{- define "tranche.uninstallMetadata" -}}
name: tranche-uninstall
annotations:
  helm.sh/hook: pre-delete,post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
# Helm starts by deleting the controller's Lease of this name, which a webhook can refuse.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: tranche-uninstall-guard
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation
---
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
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, patch]
- apiGroups: [""]
  resources: [nodes/status]
  verbs: [patch]
- apiGroups: [node.k8s.io]
  resources: [runtimeclasses]
  verbs: [list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "tranche.uninstallMetadata" . | nindent 2 }}
rules:
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: [tranche-driver]
  verbs: [get]
- apiGroups: [batch]
  resources: [jobs]
  resourceNames: [tranche-clean-up]
  verbs: [get]
- apiGroups: [apps]
  resources: [deployments/scale]
  resourceNames: [tranche-controller]
  verbs: [patch]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [tranche-controller, tranche-uninstall-guard]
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: {{ .Release.Namespace }}
  {{- include "tranche.uninstallMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tranche-uninstall}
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
  {{- /* Applied as plain objects, check-unused does nothing while it sees clean-up. */}}
  ttlSecondsAfterFinished: {{ eq $command "clean-up" | ternary 900 600 }}
  template:
    metadata: {{- include "tranche.podMetadata" (list $.Values dict dict) | nindent 6 }}
    spec:
      restartPolicy: Never
      serviceAccountName: tranche-uninstall
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ include "tranche.onLinux" $.Values.controller.nodeSelector }}
      tolerations: {{ include "tranche.controllerTolerations" $ }}
      containers:
      - name: {{ $command }}
        {{- include "tranche.image" $ | nindent 8 }}
        command:
        - tranche-controller
        - {{ $command }}
        {{- include "tranche.logFlags" $ | nindent 8 }}
        env:
        # A failed job leaves the release in the state uninstalling, and this ends that state.
        - name: ROLLBACK_COMMAND
          value: helm rollback {{ $.Release.Name }} {{ $.Release.Revision }} --namespace {{ $.Release.Namespace }}
        securityContext: {{- include "tranche.unprivileged" $ | nindent 10 }}
{{- end }}
