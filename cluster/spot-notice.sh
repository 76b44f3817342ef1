#!/usr/bin/env bash
# Runs on an AWS worker node, and passes a spot notice on to Ray, which does not look for one itself.
# Ray then drains the node: its runs write a checkpoint, and go on elsewhere.
#   spot-notice.sh HEAD_ADDRESS:PORT [THIS_NODE'S_ADDRESS]
set -u
metadata=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254}
ask() { curl --silent --fail --noproxy '*' --max-time 2 "$@"; }

own_node() {
  python - "$@" <<'PYTHON'
import sys, ray

ray.init(address=sys.argv[1], logging_level="ERROR")
own = sys.argv[2] if len(sys.argv) > 2 else ray.util.get_node_ip_address()
print(next(node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeManagerAddress"] == own))
PYTHON
}
until node=$(own_node "$@"); do sleep 5; done

until
  token=$(ask -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' "${metadata%/}/latest/api/token") &&
    ask -H "X-aws-ec2-metadata-token: $token" "${metadata%/}/latest/meta-data/spot/instance-action" &&
    ray drain-node --address "$1" --node-id "$node" --reason DRAIN_NODE_REASON_PREEMPTION \
      --reason-message 'AWS gave notice of a spot interruption.' --deadline-remaining-seconds 110
do sleep 5; done
