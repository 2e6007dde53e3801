driver:
  config:
    driverRoots: [/]
    libraryDir: usr/lib64
