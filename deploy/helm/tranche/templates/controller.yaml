{{- /*
This file defines the controller, which serves the webhooks, advises on placement and explains why a
pod waits. It also defines the controller's Service, its disruption budget and the objects that
hold its state.
*/ -}}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: tranche-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "tranche.selector" "controller" | nindent 4 }}
spec:
  replicas: {{ int .Values.controller.replicas }}
  selector:
    matchLabels: {{- include "tranche.selector" "controller" | nindent 6 }}
  template:
    metadata:
      {{- $labels := include "tranche.selector" "controller" | fromYaml }}
      {{- include "tranche.podMetadata" (list .Values $labels dict) | nindent 6 }}
    spec:
      serviceAccountName: tranche-controller
      priorityClassName: {{ .Values.controller.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ include "tranche.onLinux" .Values.controller.nodeSelector }}
      tolerations: {{ include "tranche.controllerTolerations" . }}
      {{- with .Values.controller.affinity }}
      affinity: {{ toJson . }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{ toJson $labels }}
      {{- end }}
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{- include "tranche.selector" "controller" | nindent 12 }}
      containers:
      - name: controller
        {{- include "tranche.image" . | nindent 8 }}
        command:
        - tranche-controller
        - run
        {{- include "tranche.logFlags" . | nindent 8 }}
        - --placement={{ include "tranche.word" .Values.placement }}
        - --gpu-placement={{ .Values.gpuPlacement | default "auto" }}
        - --replicas-per-gpu={{ int .Values.translate.replicas }}
        - --max-devices={{ int .Values.maxDevicesPerClaim }}
        {{- if eq (toString .Values.driver.config.allowTimesliceClaims) "false" }}
        - --forbid-timeslice-claims
        {{- end }}
        {{- /* A release that is upgraded with --reuse-values may lack these values. */}}
        {{- $translate := .Values.translate }}
        - --mig-strategy={{ $translate.migStrategy | default "mixed" }}
        {{- if include "tranche.on" $translate.renameByDefault }}
        - --rename-by-default
        {{- end }}
        {{- if and (include "tranche.replacesPlugin" .) (include "tranche.on" (dig "advertise" true $translate)) }}
        - --replace-device-plugin
        - --runtime-handler={{ $translate.runtimeHandler | default "runc" }}
        {{- end }}
        {{- if include "tranche.on" $translate.nvidiaClaims }}
        - --translate-nvidia-claims
        {{- end }}
        {{- if include "tranche.checksPolicies" . }}
        - --check-policies
        {{- end }}
        {{- if include "tranche.taintsFreeGpus" . }}
        - --taint-free-gpus
        {{- end }}
        {{- $autoscaling := .Values.autoscaling | default dict }}
        {{- if include "tranche.hasStandIns" . }}
        - --max-stand-ins={{ int ($autoscaling.maxStandIns | default 100) }}
        {{- end }}
        {{- range $autoscaling.nodeGroups }}
        - {{ printf "--node-group=%s" (toJson .) | toJson }}
        {{- end }}
        {{- if ne (toString .Values.preemption) "false" }}
        - --preempt
        {{- end }}
        {{- if eq (toString .Values.consolidation) "whenBlocked" }}
        - --move-pods
        {{- end }}
        - --preemption-grace-seconds={{ int (.Values.preemptionGraceSeconds | default 600) }}
        - --fraction-sm-limit={{ int $translate.fractionSmLimit }}
        {{- $lostGpus := .Values.lostGpus | default dict }}
        {{- if include "tranche.on" (dig "evict" true $lostGpus) }}
        - --evict-from-lost-gpus-after-seconds={{ int (dig "evictAfterSeconds" 300 $lostGpus) }}
        - --move-from-lost-gpus-after-seconds={{ int (dig "moveAfterSeconds" 30 $lostGpus) }}
        {{- end }}
        - --autosize-observe-seconds={{ int (dig "observeSeconds" 600 (.Values.autosize | default dict)) }}
        {{- $webhookPort := int (.Values.controller.webhookPort | default 9443) }}
        - --webhook-listen=0.0.0.0:{{ $webhookPort }}
        - --certificate-seconds={{ int .Values.controller.certificateSeconds }}
        env:
        - name: POD_NAME
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        # glibc otherwise keeps a heap for each thread, which wastes memory.
        - {name: MALLOC_ARENA_MAX, value: "2"}
        ports:
        - {name: http, containerPort: 9420}
        - {name: https, containerPort: 9421}
        - {name: webhook, containerPort: {{ $webhookPort }}}
        startupProbe:
          httpGet: {port: http, path: /readyz}
          periodSeconds: 1
          failureThreshold: 600
        # The kubelet may wait a whole period after the startup probe has passed.
        readinessProbe:
          httpGet: {port: http, path: /readyz}
          periodSeconds: 1
          failureThreshold: 6
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {port: http, path: /healthz}
          timeoutSeconds: 5
          failureThreshold: 6
        resources: {{ toJson .Values.controller.resources }}
        securityContext: {{- include "tranche.unprivileged" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: tranche-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "tranche.selector" "controller" | nindent 4 }}
spec:
  selector: {{- include "tranche.selector" "controller" | nindent 4 }}
  ports:
  - {name: webhook, port: 443, targetPort: webhook}
  - {name: http, port: 9420, targetPort: http}
  - {name: https, port: 9421, targetPort: https}
{{- if ne (toString .Values.controller.disruptionBudget) "false" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tranche-controller
  namespace: {{ .Release.Namespace }}
spec:
  maxUnavailable: 1
  # Otherwise a controller that cannot start would block the drain of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tranche.selector" "controller" | nindent 6 }}
{{- end }}
{{- /*
The controller fills in this Secret and these ConfigMaps. The chart creates them, so that they are
removed with the release. The controller creates them again if they are deleted.
*/}}
---
apiVersion: v1
kind: Secret
metadata:
  name: tranche-webhook
  namespace: {{ .Release.Namespace }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tranche-budgets
  namespace: {{ .Release.Namespace }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tranche-quotas
  namespace: {{ .Release.Namespace }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tranche-recent-sizes
  namespace: {{ .Release.Namespace }}
