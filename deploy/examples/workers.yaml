# Each pod has a worker with 2100Mi of a GPU, and a monitor with none. Two RTX A6000s hold 46.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: workers}
spec:
  replicas: 20
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: workers}}
  template:
    metadata: {labels: {app: workers}}
    spec:
      containers:
      - name: monitor
        image: localhost/tranche-sim:dev
        command: [sh, -c, "trap exit TERM; sleep inf & wait"]
      - name: main
        image: localhost/tranche-sim:dev
        command: [gpu-load, --memory, 1900Mi]
        resources:
          limits: {tranche.dev/gpu-memory: 2100Mi}
