{{- /*
This file defines the driver and its configuration. The driver is the kubelet plugin that runs on
every GPU node, publishes its GPUs and prepares claims.
*/ -}}

{{- $pluginDir := printf "%s/plugins/gpu.tranche.dev" .Values.kubeletDir | clean }}
{{- $registryDir := printf "%s/plugins_registry" .Values.kubeletDir | clean }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: tranche-driver
  namespace: {{ .Release.Namespace }}
data:
  config.yaml: |
    {{- include "tranche.driverConfig" . | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tranche-driver
  namespace: {{ .Release.Namespace }}
  labels: {{- include "tranche.selector" "driver" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tranche.selector" "driver" | nindent 6 }}
  # The new driver registers before the old one stops, so the kubelet is never without one.
  updateStrategy:
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      {{- $labels := include "tranche.selector" "driver" | fromYaml }}
      {{- /* A new configuration changes this hash, and so restarts the drivers. */}}
      {{- $annotations := dict "tranche.dev/config" (include "tranche.driverConfig" . | sha256sum) }}
      {{- $annotations = merge $annotations (include "tranche.outlastTenants" . | fromYaml) }}
      {{- include "tranche.podMetadata" (list .Values $labels $annotations) | nindent 6 }}
    spec:
      serviceAccountName: tranche-driver
      {{- include "tranche.onGpuNodes" . | nindent 6 }}
      containers:
      - name: driver
        {{- include "tranche.image" . | nindent 8 }}
        command:
        - tranche-driver
        - plugin
        {{- include "tranche.logFlags" . | nindent 8 }}
        - --host-root=/host
        - --config=/etc/tranche/config.yaml
        - {{ printf "--kubelet-dir=%s" (clean .Values.kubeletDir) | quote }}
        - --cdi-dir=/cdi
        - --shm-size={{ .Values.mps.shmSize }}
        env:
        - name: NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        - name: POD_UID
          valueFrom: {fieldRef: {fieldPath: metadata.uid}}
        # glibc otherwise keeps a heap for each thread, which wastes memory.
        - {name: MALLOC_ARENA_MAX, value: "2"}
        ports:
        - {name: http, containerPort: 9420}
        - {name: https, containerPort: 9421}
        startupProbe:
          httpGet: {port: http, path: /readyz}
          periodSeconds: 1
          failureThreshold: 600
        # The kubelet may wait a whole period after the startup probe has passed.
        readinessProbe:
          httpGet: {port: http, path: /readyz}
          periodSeconds: 1
          failureThreshold: 30
        livenessProbe:
          httpGet: {port: http, path: /healthz}
          timeoutSeconds: 5
          failureThreshold: 6
        resources: {{ toJson .Values.driver.resources }}
        securityContext: {privileged: true, readOnlyRootFilesystem: true}
        volumeMounts:
        - name: host
          mountPath: /host
          readOnly: true
          mountPropagation: HostToContainer
        # The kubelet is told the socket's path, so it has to be the same here as on the host.
        - name: plugin
          mountPath: {{ quote $pluginDir }}
          mountPropagation: HostToContainer
        - name: registry
          mountPath: {{ quote $registryDir }}
        - name: run
          mountPath: /run/tranche
          mountPropagation: HostToContainer
        - {name: cdi, mountPath: /cdi}
        - {name: config, mountPath: /etc/tranche}
        - {name: tmp, mountPath: /tmp}
      volumes:
      # The driver finds NVIDIA's libraries and tools in the host's file system.
      - name: host
        hostPath: {path: /}
      - name: plugin
        hostPath:
          type: DirectoryOrCreate
          path: {{ quote $pluginDir }}
      - name: registry
        hostPath:
          type: Directory
          path: {{ quote $registryDir }}
      # The driver shares this directory with the keeper.
      - name: run
        hostPath:
          type: DirectoryOrCreate
          path: /run/tranche
      - name: cdi
        hostPath:
          type: DirectoryOrCreate
          path: {{ quote .Values.cdiDir }}
      - name: config
        configMap: {name: tranche-driver}
      - name: tmp
        emptyDir: {medium: Memory, sizeLimit: 8Mi}
