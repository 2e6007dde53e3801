# A Jupyter notebook with TensorFlow, on a 4Gi share. All its kernels together get those 4Gi.
# Read the token with `kubectl logs notebook-0`, and connect with `kubectl port-forward notebook-0 8888`.
# This manifest has been admitted and placed on a simulated GPU. It has not run on a real one.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: notebook
spec:
  replicas: 1
  selector:
    matchLabels: {app: notebook}
  template:
    metadata:
      labels: {app: notebook}
    spec:
      containers:
      - name: jupyter
        image: tensorflow/tensorflow:2.19.0-gpu-jupyter
        env:
        # Without this, the first kernel that uses TensorFlow takes the whole share, as it would a whole card.
        - {name: TF_FORCE_GPU_ALLOW_GROWTH, value: "true"}
        ports:
        - {name: http, containerPort: 8888}
        volumeMounts:
        - {name: work, mountPath: /tf/work}
        resources:
          requests: {cpu: 500m, memory: 2Gi}
          limits:
            tranche.dev/gpu-memory: 4Gi
      volumes:
      # Use a PersistentVolumeClaim to keep notebooks when the pod goes.
      - {name: work, emptyDir: {}}
