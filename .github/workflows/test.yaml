name: Test

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        kubernetes: ["1.34", "1.35", "1.36", "1.37"]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # The tests take NVIDIA's libraries from Debian, and their clusters need namespaces and cgroups.
    container:
      image: rust:1.95.0-bookworm
      options: --privileged --cgroupns=host --init
    steps:
    - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
      with: {fetch-depth: 0, persist-credentials: false}
    - run: git config --global safe.directory "$GITHUB_WORKSPACE"
    - name: Download the latest patch release of Kubernetes
      env:
        RELEASE: ${{ matrix.kubernetes }}
      run: |
        version=$(curl -fsSL "https://dl.k8s.io/release/stable-$RELEASE.txt")
        url=https://dl.k8s.io/release/$version/kubernetes-server-linux-amd64.tar.gz
        curl -fsSL -o /tmp/kubernetes.tar.gz "$url"
        echo "$(curl -fsSL "$url.sha256")  /tmp/kubernetes.tar.gz" | sha256sum --check
        tar -C /opt -xzf /tmp/kubernetes.tar.gz
    - run: .ci/run
      env:
        TRANCHE_KUBERNETES: /opt/kubernetes/server/bin

  arm64:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: rust:1.95.0-bookworm
      options: --privileged --init
    steps:
    - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
      with: {persist-credentials: false}
    - run: hack/test-arm64
