# These are the chart's settings and their defaults. values.schema.json checks them.

image:
  # hack/package writes the release's registry here.
  repository: localhost/tranche
  # Empty means the chart's appVersion.
  tag: ""
  # Such as sha256:0123…. If it is set, it decides which image runs, whatever the tag is.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# These two are added to all pods of the chart.
podLabels: {}
podAnnotations: {}

log:
  # error, warn, info or debug.
  level: info
  # text, or json for one object on each line.
  format: text

networkPolicy:
  # Whether to limit the traffic of the driver, the keeper and the controller to what they need.
  enabled: false
  # The NetworkPolicy peers that may connect for metrics and status, such as Prometheus. Empty allows
  # all. They still need a token.
  metricsFrom: []
  # The ports on which the API server itself listens.
  apiServerPorts: [443, 6443]

# The kubelet's --root-dir, and a directory that the container runtime reads CDI specs from.
kubeletDir: /var/lib/kubelet
cdiDir: /var/run/cdi

# Which node a GPU pod is advised to take: pack, spread, or off to leave it to the scheduler.
placement: pack
# Which GPU of that node: spread for the least loaded, pack for the fullest that fits, or auto, which
# spreads but leaves the room that recent and waiting pods need.
gpuPlacement: auto
# With placement pack: where pods without a GPU run on GPU nodes, whether to steer them away from the nodes
# that have a free GPU. The taint's effect is PreferNoSchedule, so it keeps no pod from starting.
taintFreeGpus: true

# Whether a pod that waits for a GPU evicts pods of lower priority.
preemption: true
# The longest grace period that a preempted pod gets. It bounds how long the preemptor waits.
preemptionGraceSeconds: 600
# With whenBlocked, running pods are moved for a pod that waits only because the free GPU memory is
# scattered.
consolidation: "off"

autoscaling:
  # Whether pods that wait for a GPU get stand-in pods, for which an autoscaler adds nodes.
  standIns: false
  # Each stand-in asks for one node.
  maxStandIns: 100
  # The types of node that the autoscaler can add, in the order in which to ask for them. If this is
  # empty, Tranche goes by the nodes that it has seen.
  # - gpus: t4:4
  #   allocatable: {cpu: 47, memory: 180Gi, pods: 110}
  #   labels: {node.kubernetes.io/instance-type: g4dn.12xlarge}
  nodeGroups: []

# The most devices that one claim may ask for. A claim for more devices than a node has can stall
# all scheduling for 10 s.
maxDevicesPerClaim: 8

translate:
  # Whether to turn the GPU resources in a container's resources.limits into claims.
  enabled: true
  # What nvidia.com/gpu: 1 means. With 0 it is left to the device plugin, with 1 it is a whole GPU,
  # and with N it is 1/N of a GPU.
  replicas: 0
  # With replicas from 1: whether to provide the plugin's node labels, resources and RuntimeClasses.
  advertise: true
  # These two are the plugin's settings of the same names.
  renameByDefault: false
  migStrategy: mixed
  # The container runtime's handler for the RuntimeClass nvidia, if Tranche has to create that.
  runtimeHandler: runc
  # Whether admission policies get to see a pod's GPU limits, in a dry run, before those become claims.
  checkPolicies: true
  # Whether to turn claims for NVIDIA's DRA driver into claims for Tranche.
  nvidiaClaims: false
  # The tranche.dev/sm-limit of a fraction that names none. With 0, it is held to its own SMs.
  fractionSmLimit: 0

# A resource, such as nvidia.com/gpu, that Kubernetes itself serves with whole GPUs of Tranche and
# without a webhook. It needs the gate DRAExtendedResource, which is on from Kubernetes 1.36.
extendedResourceName: ""

lostGpus:
  # Whether to evict the pods of a GPU that no longer answers, if an owner will replace them.
  evict: true
  # How long the GPU has to stay lost before that.
  evictAfterSeconds: 300
  # The same for a pod that another GPU has room for.
  moveAfterSeconds: 30

autosize:
  # How long a workload has to run before it gets less than its written size.
  observeSeconds: 600

# These four apply to the driver and the MPS keeper.
nodeSelector: {}
# Empty keeps them off virtual nodes, such as those of Fargate.
affinity: {}
# Without the driver, the GPU pods of a tainted node could not end.
tolerations:
- {operator: Exists}
priorityClassName: system-node-critical

# Whether to add a ResourceQuota for the system priority classes. GKE admits them only with one.
criticalPodsQuota: false

driver:
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  config:
    # Where NVIDIA's driver is on the host. Empty searches the usual places.
    driverRoots: []
    # For an unusual layout, set libraryDir and binaryDir, which are inside the driver root, and
    # deviceRoot, which holds dev/.
    # libraryDir: usr/lib/nvidia
    # How tenants share a GPU: auto, mps or timeslice.
    sharing: auto
    # Whether to use MPS even where its trial shows that tenants would share one /dev/shm, or could
    # command the MPS daemon. Such a GPU is otherwise time-sliced.
    trustedTenants: false
    # Whether a claim may do without MPS on a GPU that has it, with sharing: timeslice.
    allowTimesliceClaims: true
    # The shim is a library that shows a share as the whole card and holds it to its size. It can be
    # on, off or auto. With auto, the driver tests it on the node before it uses it.
    shim: auto
    # Protocol 3 gives each share an MPS namespace. It needs NVIDIA driver 615, and has not been
    # tried on hardware.
    mpsProtocol: 2
    # From NVIDIA driver 615, set a hard memory limit on each container's cgroup.
    cgroupLimits: true
    bursts:
      # How many times its request a share may use of idle memory and of idle SMs. 1 forbids
      # bursts, and 0 sets no cap.
      maxMemoryRatio: 0
      maxSmRatio: 0
    watchdog:
      # What to do about a tenant that uses more memory than its share: enforce, warn or off.
      mode: enforce
      graceSeconds: 2
    health:
      # More XIDs that leave a GPU in service, and more that take it out of service.
      applicationXids: []
      faultXids: []
      # How long a faulty GPU has to look healthy before it is offered again.
      recoverSeconds: 60
    # Rules match on node, gpu (index, UUID or device name) and productName. Later rules win.
    # - {node: desk, gpu: 0, reservedMemory: 2Gi, sharing: timeslice}
    # - {productName: NVIDIA GB10, memory: 100Gi}
    # - {node: big, gpu: 7, exclude: true}
    # - {shares: 8}
    gpus: []

mps:
  # A pod that has a share, and no volume at /dev/shm, gets a private one of this size. It takes
  # memory only as it fills, and that counts against the pod's own memory limit.
  shmSize: 8Gi
  resources:
    requests: {cpu: 10m, memory: 64Mi}

controller:
  replicas: 2
  # The port at which the API server calls the controller's pods.
  webhookPort: 9443
  # How long each webhook certificate is valid. It is replaced after two thirds of that.
  certificateSeconds: 7776000
  resources:
    requests: {cpu: 20m, memory: 64Mi}
  # Whether a PodDisruptionBudget lets only one replica be evicted at a time.
  disruptionBudget: true
  nodeSelector: {}
  # Empty means that the replicas prefer different nodes.
  affinity: {}
  tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  priorityClassName: system-cluster-critical

monitoring:
  # These three need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # Recording rules that give the DCGM exporter's metrics the labels of each pod on a GPU.
  dcgmRules: false
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: false
  # SERVICE:PORT of a Prometheus with an unusual name, which the role tranche-reader may then query.
  prometheusService: ""
  labels: {}

simulator:
  image:
    repository: localhost/tranche-sim
    tag: ""
    digest: ""
  # A node labelled tranche.dev/simulated-pool=NAME gets that pool's GPUs.
  # small: {gpus: [{model: t4, count: 2}]}
  # linked: {gpus: [{model: h100, count: 8, nvlink: nvswitch}]}
  # old: {driverVersion: 470.256.02, gpus: [{name: Tesla K80, memory: 11441Mi, count: 4}]}
  pools: {}
  # Simulate on nodes that have a real GPU too. It needs driverRoots: [/var/lib/tranche-sim].
  besideRealGpus: false
