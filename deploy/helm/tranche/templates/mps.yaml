{{- /*
This file defines the keeper, which runs the MPS daemons on every GPU node. It has a pod of its own
so that the driver can restart without ending any tenant's CUDA context.
*/ -}}

{{- /*
The spec of the keeper's pod. Its rendered text, comments included, is hashed into the annotation
tranche.dev/revision, so any change to it makes the controller replace the keepers.
*/}}
{{- define "tranche.keeper" -}}
automountServiceAccountToken: false
{{ include "tranche.onGpuNodes" . }}
containers:
- name: keeper
  {{- include "tranche.image" . | nindent 2 }}
  command:
  - tranche-driver
  - keeper
  {{- include "tranche.logFlags" . | nindent 2 }}
  - --host-root=/host
  - --shm-size={{ .Values.mps.shmSize }}
  # No liveness probe: a restart would end every tenant's CUDA context.
  readinessProbe:
    exec: {command: [tranche-driver, keeper-status]}
    periodSeconds: 5
    failureThreshold: 18
    timeoutSeconds: 10
  startupProbe:
    exec: {command: [tranche-driver, keeper-status]}
    periodSeconds: 1
    timeoutSeconds: 10
    failureThreshold: 120
  resources: {{ toJson .Values.mps.resources }}
  securityContext: {privileged: true, readOnlyRootFilesystem: true}
  volumeMounts:
  - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
  - {name: run, mountPath: /run/tranche, mountPropagation: Bidirectional}
volumes:
- {name: host, hostPath: {path: /}}
- {name: run, hostPath: {type: DirectoryOrCreate, path: /run/tranche}}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tranche-mps
  namespace: {{ .Release.Namespace }}
  labels: {{- include "tranche.selector" "mps" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tranche.selector" "mps" | nindent 6 }}
  # The controller deletes a keeper of another revision once its node has no shares.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      {{- $labels := include "tranche.selector" "mps" | fromYaml }}
      {{- $pod := print (include "tranche.keeper" .) (include "tranche.podMetadata" (list .Values dict dict)) }}
      {{- $annotations := dict "tranche.dev/revision" (sha256sum $pod) }}
      {{- $annotations = merge $annotations (include "tranche.outlastTenants" . | fromYaml) }}
      {{- include "tranche.podMetadata" (list .Values $labels $annotations) | nindent 6 }}
    spec:
      {{- include "tranche.keeper" . | nindent 6 }}
