#!/usr/bin/env bash
# Two hosts with a cable between them, made of namespaces, each with one rank. It needs no privilege.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ ${1:-} == inside ]] || exec unshare --user --map-root-user --net --mount bash comm/two_hosts.sh inside

mount -t tmpfs tmpfs /run
ip netns add host0
ip netns add host1
ip link add name cable netns host0 type veth peer name cable netns host1

run_rank() {
  export RANK=$1 WORLD_SIZE=2 MASTER_ADDR=10.0.0.1 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=cable
  timeout 100 nsenter --net=/run/netns/host"$1" unshare --uts bash -ec "
    hostname host$1
    ip address add 10.0.0.$(($1 + 1))/24 dev cable
    ip link set lo up
    ip link set cable up
    exec \"\${PYTHON:-python}\" -c 'from comm.test_fallback import on_a_host_of_its_own as run; run()'"
}
run_rank 1 &
run_rank 0
wait $!
