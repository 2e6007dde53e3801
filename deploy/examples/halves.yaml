# Three pods that each ask for half of a GPU. One card runs two, and the third waits.
apiVersion: apps/v1
kind: Deployment
metadata: {name: halves}
spec:
  replicas: 3
  selector: {matchLabels: {app: halves}}
  template:
    metadata: {labels: {app: halves}}
    spec:
      containers:
      - name: main
        image: localhost/tranche-sim:dev
        command: [gpu-load, --memory, 3Gi]
        resources:
          limits: {nvidia.com/gpu: 0.5}
