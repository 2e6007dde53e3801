# Merge this into Kueue's configuration. It turns every way of asking for a GPU into GPU memory.
# The factors are for a T4, of which Tranche offers 14848Mi, and for translate.replicas: 1.
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
featureGates: {KueueDRAIntegrationConsumableCapacity: true}
# A Job that has its quota and yet finds no room for all its pods gives up those that it has.
waitForPodsReady: {timeout: 10m}
resources:
  # The quota is on memory, and what a share may burst to is free.
  excludeResourcePrefixes:
  - tranche.dev/sm-
  - tranche.dev/gpu-memory-limit
  - nvidia.com/gpucores
  - nvidia.com/priority
  transformations:
  - {input: nvidia.com/gpu, strategy: Replace, outputs: {tranche.dev/gpu-memory: 14848Mi}}
  - {input: tranche.dev/gpu-milli, strategy: Replace, outputs: {tranche.dev/gpu-memory: "15569256"}}
  - {input: nvidia.com/gpumem, strategy: Replace, outputs: {tranche.dev/gpu-memory: 1Mi}}
  - {input: nvidia.com/gpumem-percentage, strategy: Replace, outputs: {tranche.dev/gpu-memory: "155692564"}}
  deviceClassMappings:
  - name: tranche.dev/gpu-memory
    deviceClassNames: [shared.gpu.tranche.dev, exclusive.gpu.tranche.dev, mig.gpu.tranche.dev]
    sources:
    - capacity:
        name: memory
        driver: gpu.tranche.dev
        deviceSelector: {cel: {expression: 'device.attributes["gpu.tranche.dev"].type != "placeholder"'}}
