# Written for the device plugin, and unchanged. With the chart value translate.replicas: 16, all fit one GPU.
apiVersion: apps/v1
kind: Deployment
metadata: {name: sixteen}
spec:
  replicas: 16
  selector: {matchLabels: {app: sixteen}}
  template:
    metadata: {labels: {app: sixteen}}
    spec:
      containers:
      - name: main
        image: localhost/tranche-sim:dev
        command: [gpu-load, --memory, 512Mi]
        resources:
          limits: {nvidia.com/gpu: 1}
