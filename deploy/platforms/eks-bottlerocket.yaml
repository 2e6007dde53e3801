driver:
  config:
    driverRoots: [/]
    libraryDir: usr/lib/nvidia/tesla
