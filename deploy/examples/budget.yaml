# The namespace may hold 6Gi of GPU memory, so three of these 50 pods run.
apiVersion: v1
kind: ResourceQuota
metadata: {name: gpu}
spec:
  hard: {requests.tranche.dev/gpu-memory: 6Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: budgeted}
spec:
  replicas: 50
  selector: {matchLabels: {app: budgeted}}
  template:
    metadata: {labels: {app: budgeted}}
    spec:
      containers:
      - name: main
        image: localhost/tranche-sim:dev
        command: [gpu-load, --memory, 1Gi]
        resources:
          limits: {tranche.dev/gpu-memory: 2Gi}
