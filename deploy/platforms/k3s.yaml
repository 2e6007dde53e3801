# k3s keeps the kubelet's usual directory, and uses the host's NVIDIA packages. One controller is enough on one node.
controller:
  replicas: 1
