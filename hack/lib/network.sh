# shellcheck shell=bash
# This file lays out the local cluster's network. Each node has a network namespace. Node 1 has a
# bridge that the others are plugged into, and routes between their pods.

all_pods=10.88.0.0/16

node_address() { echo "10.77.0.$1"; }

pod_subnet() { echo "10.88.$((($1 - 1) * 8)).0/21"; }

# There is no kube-proxy. The API server listens on its own service address, and reaches webhooks
# at their pods.
create_network() {
  ip link set lo up
  ip link add node0 up type bridge
  ip addr add 10.77.0.1/24 dev node0
  ip addr add 10.96.0.1/32 dev node0
}

# Usage: join_network NUMBER
# Runs on a later node, which waits until plug_in has taken the other end of its link.
join_network() {
  ip link set lo up
  # The kernel names the other end veth0. BusyBox's ip cannot name it.
  ip link add node0 type veth
  while ip link show dev veth0 &>/dev/null; do sleep 0.05; done
  ip link set node0 up
  ip addr add "$(node_address "$1")/24" dev node0
  ip route add $all_pods via 10.77.0.1
  ip route add 10.96.0.0/16 via 10.77.0.1
}

# Usage: plug_in IP NUMBER PID FIRST_PID
# Runs on the host, with the program IP and the PIDs of a process on that node and on node 1. It
# fails until the node has made its link.
plug_in() {
  local on_node=(nsenter -t "$3" --net "$1") on_first=(nsenter -t "$4" --net "$1")
  # A node that has gone may still have its link for a moment.
  local link=node$2-$3
  "${on_node[@]}" link set veth0 name "$link" &&
    "${on_node[@]}" link set "$link" netns "$4" &&
    "${on_first[@]}" link set "$link" master node0 up &&
    "${on_first[@]}" route replace "$(pod_subnet "$2")" via "$(node_address "$2")"
}
