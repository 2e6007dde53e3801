driver:
  config:
    driverRoots: [/]
    libraryDir: usr/local/glibc/usr/lib
    binaryDir: usr/local/bin
