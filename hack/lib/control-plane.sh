# shellcheck shell=bash
# This file holds the steps of hack/lib/node that only the node with the control plane takes.

create_credentials() {
  # These are the service account key, a certificate authority and the API server's certificate.
  local new_key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365)
  {
    openssl ecparam -name prime256v1 -genkey -noout -out sa.key
    openssl req -x509 "${new_key[@]}" -keyout ca.key -out ca.crt -subj /CN=ca
    openssl req "${new_key[@]}" -keyout api.key -subj /CN=api |
      openssl x509 -req -CA ca.crt -CAkey ca.key -set_serial 1 -days 365 -out api.crt \
        -extfile <(echo subjectAltName=IP:127.0.0.1,IP:10.77.0.1,IP:10.96.0.1)
  } 2>log/openssl

  # The administrator and each kubelet get a token and a kubeconfig.
  local user_and_group token user group
  for user_and_group in admin,system:masters system:node:node-{a..z},system:nodes; do
    token=$(openssl rand -hex 16)
    user=${user_and_group%,*}
    group=${user_and_group#*,}
    echo "$token,$user,$user,$group" >>tokens.csv
    cat >"${user##*:}.conf" <<JSON
{"apiVersion": "v1", "kind": "Config", "current-context": "tranche",
 "clusters": [{"name": "tranche",
               "cluster": {"server": "https://10.77.0.1", "certificate-authority": "ca.crt"}}],
 "users": [{"name": "tranche", "user": {"token": "$token"}}],
 "contexts": [{"name": "tranche", "context": {"cluster": "tranche", "user": "tranche"}}]}
JSON
  done
}

# Usage: start_api_server GATE_FLAG APIS
start_api_server() {
  start etcd etcd --data-dir etcd --unsafe-no-fsync --listen-client-urls http://127.0.0.1:2379 \
    --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
  start apiserver kube-apiserver "$1" --etcd-servers=http://127.0.0.1:2379 \
    --advertise-address=10.77.0.1 --secure-port=443 \
    --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=tokens.csv \
    --authorization-mode=Node,RBAC --allow-privileged \
    --enable-admission-plugins=NodeRestriction,PodNodeSelector \
    --service-account-key-file=sa.key --service-account-signing-key-file=sa.key \
    --service-account-issuer=https://kubernetes.default.svc --service-cluster-ip-range=10.96.0.0/16 \
    --kubelet-preferred-address-types=InternalIP --enable-aggregator-routing \
    "--runtime-config=$2"
}

# Usage: start_controllers GATE_FLAG
start_controllers() {
  local flags=("$1" --kubeconfig=admin.conf --leader-elect=false --secure-port=0
    --kube-api-qps=500 --kube-api-burst=1000)
  # Without the node lifecycle controller, Node objects that have no kubelet stay Ready.
  start controller-manager kube-controller-manager "${flags[@]}" \
    '--controllers=*,-node-lifecycle-controller' \
    --service-account-private-key-file=sa.key --root-ca-file=ca.crt
  start scheduler kube-scheduler "${flags[@]}"
}

prepare_for_pods() {
  until kubectl get serviceaccount default &>/dev/null; do sleep 0.3; done
  # When many pods arrive at once, the API server may refuse the kubelet a claim because it has yet to
  # link that claim to the node. The kubelet would then wait a minute, before it ever calls a driver.
  {
    kubectl create clusterrole read-claims --verb=get --resource=resourceclaims.resource.k8s.io
    kubectl create clusterrolebinding read-claims --clusterrole=read-claims --group=system:nodes
  } &>log/read-claims
  if ((HOLLOW_NODES > 0)); then
    start hollow-nodes tranche-dev hollow --nodes "$HOLLOW_NODES" --gpus "$GPUS" --nvlink "$NVLINK"
  fi
}
