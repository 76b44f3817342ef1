#!/usr/bin/env bash
# Runs on an AWS worker node, and passes a spot notice on to Ray, which does not look for one itself.
# Ray then drains the node: its runs write a checkpoint, and go on elsewhere. Usage: spot-notice.sh HEAD_ADDRESS:PORT
set -u
address=$1
metadata=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254}
ask() { curl --silent --fail --noproxy '*' --max-time 2 "$@"; }

until
  token=$(ask -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' "${metadata%/}/latest/api/token") &&
    ask -H "X-aws-ec2-metadata-token: $token" "${metadata%/}/latest/meta-data/spot/instance-action" &&
    RAY_ADDRESS=$address ray drain-node --address "$address" --reason DRAIN_NODE_REASON_PREEMPTION \
      --reason-message 'AWS gave notice of a spot interruption.' --deadline-remaining-seconds 110
do sleep 5; done
