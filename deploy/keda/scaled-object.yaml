# KEDA scales the Deployment web of the namespace default, so that its pods are active on their GPUs for
# 70% of the time. Change those names in the query too.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: web, namespace: default}
spec:
  scaleTargetRef: {name: web}
  # With no pod there is no activity that could start one.
  minReplicaCount: 1
  maxReplicaCount: 10
  triggers:
  - type: prometheus
    metadata:
      serverAddress: http://prometheus-operated.monitoring:9090
      threshold: "0.7"
      # Activity that is not known must not look like none. Such a pod counts like the others.
      ignoreNullValues: "false"
      query: >-
        avg(
          max by (pod) (rate(tranche_claim_active_seconds_total{namespace="default"}[2m]))
          and on (pod) tranche_pod_info{namespace="default", workload="deployment/web"}
        ) * count(count by (pod) (tranche_pod_info{namespace="default", workload="deployment/web"}))
