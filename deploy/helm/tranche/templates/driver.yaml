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
      labels: {{- include "tranche.selector" "driver" | nindent 8 }}
      annotations:
        tranche.dev/config: {{ include "tranche.driverConfig" . | sha256sum }}
    spec:
      serviceAccountName: tranche-driver
      {{- include "tranche.onGpuNodes" . | nindent 6 }}
      containers:
      - name: driver
        {{- include "tranche.image" . | nindent 8 }}
        command:
        - tranche-driver
        - plugin
        - --host-root=/host
        - --config=/etc/tranche/config.yaml
        - {{ printf "--kubelet-dir=%s" (clean .Values.kubeletDir) | quote }}
        - --cdi-dir=/cdi
        env:
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
        - {name: MALLOC_ARENA_MAX, value: "2"}
        ports:
        - {name: http, containerPort: 9420}
        startupProbe:
          httpGet: {port: http, path: /readyz}
          periodSeconds: 1
          failureThreshold: 600
        readinessProbe:
          httpGet: {port: http, path: /readyz}
        livenessProbe:
          httpGet: {port: http, path: /healthz}
          timeoutSeconds: 5
          failureThreshold: 6
        resources: {{ toJson .Values.driver.resources }}
        securityContext: {privileged: true, readOnlyRootFilesystem: true}
        volumeMounts:
        - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
        - {name: plugin, mountPath: {{ printf "%s/plugins/gpu.tranche.dev" .Values.kubeletDir | clean | quote }}, mountPropagation: HostToContainer}
        - {name: registry, mountPath: {{ printf "%s/plugins_registry" .Values.kubeletDir | clean | quote }}}
        - {name: run, mountPath: /run/tranche, mountPropagation: HostToContainer}
        - {name: cdi, mountPath: /cdi}
        - {name: config, mountPath: /etc/tranche}
        - {name: tmp, mountPath: /tmp}
      volumes:
      - {name: host, hostPath: {path: /}}
      - {name: plugin, hostPath: {type: DirectoryOrCreate, path: {{ printf "%s/plugins/gpu.tranche.dev" .Values.kubeletDir | clean | quote }}}}
      - {name: registry, hostPath: {type: Directory, path: {{ printf "%s/plugins_registry" .Values.kubeletDir | clean | quote }}}}
      - {name: run, hostPath: {type: DirectoryOrCreate, path: /run/tranche}}
      - {name: cdi, hostPath: {type: DirectoryOrCreate, path: {{ quote .Values.cdiDir }}}}
      - {name: config, configMap: {name: tranche-driver}}
      - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 8Mi}}
