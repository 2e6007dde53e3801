# With the chart value translate.replicas: 10, four GPUs run 40 of these and the 41st waits.
apiVersion: apps/v1
kind: Deployment
metadata: {name: forty}
spec:
  replicas: 41
  selector: {matchLabels: {app: forty}}
  template:
    metadata: {labels: {app: forty}}
    spec:
      containers:
      - name: main
        image: localhost/tranche-sim:dev
        command: [gpu-load, --memory, 512Mi]
        resources:
          limits: {nvidia.com/gpu: 1}
