# The webhook refuses this claim, so a dry run of it shows whether the webhook is answering.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: probe, namespace: default}
spec:
  devices:
    config:
    - opaque: {driver: gpu.tranche.dev, parameters: {kind: Probe}}
    requests:
    - name: gpu
      exactly: {deviceClassName: exclusive.gpu.tranche.dev}
