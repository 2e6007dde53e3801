nodeSelector:
  nvidia.com/gpu.present: "true"
driver:
  config:
    # The operator's driver container, or else the host's own driver.
    driverRoots: [/run/nvidia/driver, /]
