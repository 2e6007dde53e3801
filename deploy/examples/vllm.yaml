# vLLM serves a small model on an 8Gi share. It sees the share as the whole card, so it needs no memory option.
# This manifest has been admitted and placed on a simulated GPU. It has not run on a real one.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 1
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      # Kubernetes would otherwise set VLLM_PORT from the Service's name, and vLLM reads that variable.
      enableServiceLinks: false
      containers:
      - name: vllm
        image: vllm/vllm-openai:v0.11.0
        args: [--model, Qwen/Qwen2.5-0.5B-Instruct, --max-model-len, "4096"]
        ports:
        - {name: http, containerPort: 8000}
        readinessProbe:
          httpGet: {path: /health, port: http}
        resources:
          requests: {cpu: "1", memory: 6Gi}
          limits:
            tranche.dev/gpu-memory: 8Gi
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
  - {name: http, port: 8000}
