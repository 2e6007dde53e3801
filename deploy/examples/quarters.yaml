# Five pods that each ask for 3Gi and a quarter of the SMs. One T4 runs four of them.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: quarter}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: shared.gpu.tranche.dev
          capacity:
            requests: {memory: 3Gi, smPercent: "25"}
---
apiVersion: v1
kind: Pod
metadata: {name: quarter-1, labels: {app: quarter}}
spec:
  resourceClaims: [{name: gpu, resourceClaimTemplateName: quarter}]
  containers:
  - name: main
    image: localhost/tranche-sim:dev
    command: [gpu-load, --memory, 2Gi]
    resources: {claims: [{name: gpu}]}
---
apiVersion: v1
kind: Pod
metadata: {name: quarter-2, labels: {app: quarter}}
spec:
  resourceClaims: [{name: gpu, resourceClaimTemplateName: quarter}]
  containers:
  - name: main
    image: localhost/tranche-sim:dev
    command: [gpu-load, --memory, 2Gi]
    resources: {claims: [{name: gpu}]}
---
apiVersion: v1
kind: Pod
metadata: {name: quarter-3, labels: {app: quarter}}
spec:
  resourceClaims: [{name: gpu, resourceClaimTemplateName: quarter}]
  containers:
  - name: main
    image: localhost/tranche-sim:dev
    command: [gpu-load, --memory, 2Gi]
    resources: {claims: [{name: gpu}]}
---
apiVersion: v1
kind: Pod
metadata: {name: quarter-4, labels: {app: quarter}}
spec:
  resourceClaims: [{name: gpu, resourceClaimTemplateName: quarter}]
  containers:
  - name: main
    image: localhost/tranche-sim:dev
    command: [gpu-load, --memory, 2Gi]
    resources: {claims: [{name: gpu}]}
---
apiVersion: v1
kind: Pod
metadata: {name: quarter-5, labels: {app: quarter}}
spec:
  resourceClaims: [{name: gpu, resourceClaimTemplateName: quarter}]
  containers:
  - name: main
    image: localhost/tranche-sim:dev
    command: [gpu-load, --memory, 2Gi]
    resources: {claims: [{name: gpu}]}
