# shellcheck shell=bash
# This file holds the paths and functions that the scripts in hack/ share. Each of them sources it.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
target=${CARGO_TARGET_DIR:-$root/target}
tools=${TRANCHE_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/tranche/tools}
# The directory with kube-apiserver, kube-controller-manager, kube-scheduler, kubelet and kubectl.
kubernetes_dir=${TRANCHE_KUBERNETES:-$tools/bin}
profile=${TRANCHE_PROFILE:-debug}
# How long a script waits for one step. An emulated processor needs minutes to start Kubernetes.
wait_seconds=600
export root target tools kubernetes_dir profile wait_seconds

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

# Stops the script if this machine cannot run the local cluster. Call it before any fetch or build.
require_cluster_host() {
  [[ $(uname -s) == Linux ]] || die "the local cluster needs Linux; use a virtual machine"
  ((EUID == 0)) ||
    die "the local cluster needs root, for namespaces and cgroups; run: sudo -E env \"PATH=\$PATH\" $0"
  unshare --mount --net --pid --fork true 2>/dev/null ||
    die "cannot create namespaces here; in a container, run it with --privileged"
}

# Prints 34 for Kubernetes 1.34, and stops the script if the programs cannot make a cluster.
kubernetes_minor() {
  local program
  [[ $kubernetes_dir == /* ]] || die "TRANCHE_KUBERNETES is $kubernetes_dir; write an absolute path"
  for program in kube-{apiserver,controller-manager,scheduler} kubelet kubectl; do
    [[ -x $kubernetes_dir/$program ]] ||
      die "$kubernetes_dir/$program is missing; run hack/setup, or correct TRANCHE_KUBERNETES"
  done
  if [[ ! $("$kubernetes_dir/kube-apiserver" --version) =~ v1\.([0-9]+) ]] || ((BASH_REMATCH[1] < 34)); then
    die "$kubernetes_dir does not hold Kubernetes 1.34 or later"
  fi
  echo "${BASH_REMATCH[1]}"
}

# The unit tests turn this feature on. Without it here, all that uses Tokio would be compiled twice.
cargo_options=(--profile "${profile/debug/dev}")
if [[ $profile == debug ]]; then cargo_options+=(--features tokio/test-util); fi

# Builds the whole workspace, so that features always resolve the same way and nothing is built
# twice.
build() {
  command -v cargo >/dev/null || die "cargo is missing; install Rust 1.95 or later with rustup"
  command -v cc >/dev/null || die "a C compiler is missing; install gcc"
  say "Building ($profile)"
  (cd "$root" && cargo build --locked --workspace "${cargo_options[@]}")
}
