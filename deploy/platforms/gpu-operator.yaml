# Set the operator's driver.upgradePolicy.drain.enable=true. It does not evict Tranche's tenants
# otherwise, and its upgrades fail while they run.
nodeSelector:
  nvidia.com/gpu.present: "true"
driver:
  config:
    # The operator's driver container, or else the host's own driver.
    driverRoots: [/run/nvidia/driver, /]
