criticalPodsQuota: true
controller:
  # A private cluster's firewall lets the control plane reach pods only at 443 and at this port.
  webhookPort: 10250
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
      - matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: Exists}]
driver:
  config:
    # Container-Optimized OS, then Ubuntu.
    driverRoots: [/home/kubernetes/bin/nvidia, /opt/nvidia]
# Autoscalers count a GPU node as ready only once it has nvidia.com/gpu.
translate:
  replicas: 1
