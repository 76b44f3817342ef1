"""The shipped cluster files, under Ray's own launcher, against stand-ins."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import boto3
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.processes import free_port, isolated
from tests.support import ROOT, langdit_here

RANGE = "192.0.2.7/32"


@pytest.mark.parametrize("name", ["gpu.yaml", "onprem.yaml"])
@pytest.mark.parametrize("initialised", [False, True])
def test_rays_own_validation(name, initialised, tmp_path):
    root = tmp_path if initialised else ROOT
    if initialised:
        assert langdit_here("init", root)[0] == 0
    text = (root / "cluster" / name).read_text()
    config = prepare_config(yaml.safe_load(text))
    validate_config(config)
    assert all((root / source).exists() for source in config["file_mounts"].values())
    assert "FILL_IN" not in text.partition("End of what to fill in")[2]
    assert (
        config["head_setup_commands"] == config["worker_setup_commands"] == ["bash ~/langdit-source/cluster/setup.sh"]
    )
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


def efa(folder, text, subnet):
    (folder / "asked.yaml").write_text(text)
    words = [sys.executable, ROOT / "cluster" / "efa.py", folder / "asked.yaml", subnet]
    return subprocess.run(words, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("instance", "cards"), [("p5.48xlarge", 32), ("p4d.24xlarge", 4), ("g6e.xlarge", 0)])
def test_every_network_card_gets_an_efa_interface(instance, cards, tmp_path, aws):
    text = (ROOT / "cluster" / "gpu.yaml").read_text().replace("p5.48xlarge", instance)
    result = efa(tmp_path, text, "subnet-1")
    if not cards:
        assert (result.returncode, result.stdout) == (1, "")
        assert "has no EFA" in result.stderr
        return
    config = yaml.safe_load(text.replace("    {SecurityGroupIds: [*security_group]}\n", result.stdout))
    first, *others = interfaces = config["available_node_types"]["gpu"]["node_config"]["NetworkInterfaces"]
    assert [each["NetworkCardIndex"] for each in interfaces] == list(range(cards))
    assert (first["DeviceIndex"], first["InterfaceType"]) == (0, "efa")
    assert {each["InterfaceType"] for each in others} == {"efa-only"}


@pytest.mark.clusters
@isolated
@pytest.mark.parametrize(("market", "spanning"), [("{}", True), ("{MarketType: spot}", False)])
def test_ray_up_and_down(market, spanning, tmp_path, aws):
    """moto hands out addresses that look real, so ssh and rsync are stand-ins that only record their calls."""
    session = boto3.session.Session()
    ec2 = session.client("ec2")
    stacks = session.client("cloudformation")
    parameters = [
        {"ParameterKey": key, "ParameterValue": value} for key, value in {"SshRange": RANGE, "Bucket": aws}.items()
    ]
    template = (ROOT / "cluster" / "aws-access.yaml").read_text()
    if not stacks.describe_stacks()["Stacks"]:
        stacks.create_stack(
            StackName="langdit", TemplateBody=template, Parameters=parameters, Capabilities=["CAPABILITY_NAMED_IAM"]
        )
    group = stacks.describe_stacks(StackName="langdit")["Stacks"][0]["Outputs"][0]["OutputValue"]
    filled = (ROOT / "cluster" / "gpu.yaml").read_text().replace("FILL_IN_SECURITY_GROUP_ID", group)
    filled = filled.replace("FILL_IN_IMAGE_ID", ec2.describe_images()["Images"][0]["ImageId"]).replace(
        "&market {}", f"&market {market}"
    )
    if spanning:
        network = efa(tmp_path, filled, ec2.describe_subnets()["Subnets"][0]["SubnetId"]).stdout
        filled = filled.replace("    {SecurityGroupIds: [*security_group]}\n", network)
    (tmp_path / "gpu.yaml").write_text(filled)
    for tool in ("ssh", "rsync"):
        (tmp_path / tool).write_text(f'#!/bin/sh\necho {tool} "$@" >> "{tmp_path}/calls"\n')
        (tmp_path / tool).chmod(0o755)
    environment = os.environ | {
        "HOME": str(tmp_path),
        "TMPDIR": str(tmp_path),
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
    }

    def ray(*arguments):
        subprocess.run(
            [Path(sys.executable).with_name("ray"), *arguments, "--yes", tmp_path / "gpu.yaml"],
            cwd=ROOT,
            env=environment,
            check=True,
            timeout=300,
        )

    def running():
        found = ec2.describe_instances(Filters=[{"Name": "instance-state-name", "Values": ["running", "stopped"]}])
        return [instance for reservation in found["Reservations"] for instance in reservation["Instances"]]

    ray("up", "--no-config-cache", "--disable-usage-stats")
    (head,) = running()
    assert head["InstanceType"] == "m6i.2xlarge"
    assert head["IamInstanceProfile"]["Arn"].rpartition("/")[2] == "langdit-head"
    groups = ec2.describe_security_groups(GroupIds=[entry["GroupId"] for entry in head["SecurityGroups"]])[
        "SecurityGroups"
    ]
    opened = [
        (rule.get("FromPort"), source["CidrIp"])
        for each in groups
        for rule in each["IpPermissions"]
        for source in rule["IpRanges"]
    ]
    assert opened == [(22, RANGE)]
    calls = (tmp_path / "calls").read_text()
    assert all(part in calls for part in ("constraints.txt", "cluster/setup.sh", "ray start --head"))

    # Ray's validation does not look inside a node's configuration, so the worker's is put to EC2 as the head would.
    worker = yaml.safe_load(filled)["available_node_types"]["gpu"]["node_config"]
    tags = [{"Key": "ray-cluster-name", "Value": "langdit"}, {"Key": "ray-node-type", "Value": "worker"}]
    (launched,) = ec2.run_instances(
        MinCount=1, MaxCount=1, TagSpecifications=[{"ResourceType": "instance", "Tags": tags}], **worker
    )["Instances"]
    assert (launched.get("InstanceLifecycle") == "spot") == ("spot" in market)
    assert ("Placement" in worker) == spanning  # moto takes it, but keeps no placement groups.
    assert [each["GroupId"] for each in launched["NetworkInterfaces"][0]["Groups"]] == [group]
    ray("down")
    assert running() == []


@pytest.mark.clusters
@isolated
def test_the_head_of_ones_own_machines_starts_every_worker(tmp_path, start):
    """The file's own command and the real autoscaler. ssh and rsync are stand-ins that only record their calls."""
    workers = ["127.0.0.2", "127.0.0.3"]
    filled = (ROOT / "cluster" / "onprem.yaml").read_text().replace("FILL_IN_HEAD_ADDRESS", "127.0.0.1")
    config = prepare_config(yaml.safe_load(filled.replace("FILL_IN_WORKER_ADDRESS", ", ".join(workers))))
    (tmp_path / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(config | {"file_mounts": {}}))
    calls = tmp_path / "calls"
    (tmp_path / ".ssh").mkdir()
    for empty in (calls, tmp_path / ".ssh" / "id_ed25519"):
        empty.touch()
    for tool in ("ssh", "rsync"):
        (tmp_path / tool).write_text(f'#!/bin/sh\necho "$@" >> "{calls}"\n')
        (tmp_path / tool).chmod(0o755)
    line = config["head_start_ray_commands"][-1].rpartition("&&")[2].replace("6379", str(free_port()))
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        environment = {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": scratch,
            "RAY_AUTH_MODE": "disabled",
            "PATH": os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]),
            # As `ray up` sets them.
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": "127.0.0.1",
            "RAY_NODE_TYPE_NAME": config["head_node_type"],
        }
        small = "--block --node-ip-address=127.0.0.1 --include-dashboard=false --object-store-memory=100000000"
        head = start(["bash", "-c", f"{line} {small}"], environment)

        def started(address):
            return any(
                f"@{address}" in call and "ray start --address" in call for call in calls.read_text().split("\n")
            )

        head.wait_for(lambda: all(map(started, workers)), "both workers")
        assert not started("127.0.0.1")
        head.kill()
