"""Prints the `network` value of gpu.yaml for runs that span nodes: an EFA interface on each of the network cards."""

import argparse
import sys
import textwrap
from pathlib import Path
from typing import Any

import boto3
import yaml
from botocore.exceptions import BotoCoreError, ClientError


def interfaces(cards: int, security_group: str, subnet: str) -> list[dict[str, Any]]:
    """The first carries IP traffic too. The others carry only EFA's, so they take no addresses and need no routes."""
    return [
        {
            "NetworkCardIndex": card,
            "DeviceIndex": 1 if card else 0,
            "InterfaceType": "efa-only" if card else "efa",
            "Groups": [security_group],
            "SubnetId": subnet,
        }
        for card in range(cards)
    ]


def main() -> None:
    """Asks EC2 what the file's instance type has."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="your gpu.yaml, with its region, security group and instance type")
    parser.add_argument("subnet", help="the id of the workers' subnet")
    options = parser.parse_args()
    try:
        chosen = yaml.safe_load(options.file.read_bytes())["metadata"]
        ec2 = boto3.client("ec2", region_name=chosen["region"])
        (described,) = ec2.describe_instance_types(InstanceTypes=[chosen["gpu_instance"]])["InstanceTypes"]
    except (OSError, yaml.YAMLError, BotoCoreError, ClientError) as error:
        sys.exit(f"error: {error}")
    network = described["NetworkInfo"]
    if not network["EfaSupported"]:
        sys.exit(f"error: {chosen['gpu_instance']} has no EFA. Leave `network` as it is, or choose another type.")
    cards = network["EfaInfo"]["MaximumEfaInterfaces"]
    if cards < network["MaximumNetworkCards"]:
        sys.exit(f"error: only some cards of {chosen['gpu_instance']} take EFA. List them as AWS's guide for it does.")
    if cards > 1:
        print("AWS gives these nodes no public address, so the subnet needs a NAT gateway.", file=sys.stderr)
    lines = ["Placement: {GroupName: langdit}", "NetworkInterfaces:"]
    for interface in interfaces(cards, chosen["security_group"], options.subnet):
        lines.append("- " + yaml.safe_dump(interface, default_flow_style=True, sort_keys=False, width=200).strip())
    print(textwrap.indent("\n".join(lines), "    "))


if __name__ == "__main__":
    main()
