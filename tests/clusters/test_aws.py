"""deploy/aws.yaml and cluster.yaml against moto, which answers for AWS inside this process."""

import json
import os

import pytest
import yaml

from tests.clusters.manual import documented, filled
from tests.toys import ROOT

REGION, ADDRESS = "us-west-2", "198.51.100.7"


@pytest.fixture
def aws(on_request, monkeypatch, tmp_path):
    import boto3
    import moto

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray writes a key there
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # and waits half a minute for its role to spread
    monkeypatch.chdir(ROOT)
    with moto.mock_aws(config={"iam": {"load_aws_managed_policies": True}}):
        yield boto3.Session(region_name=REGION).client


def test_the_template_passes_awss_linter(on_request):
    import cfnlint

    assert cfnlint.lint((ROOT / "deploy/aws.yaml").read_text(), regions=[REGION]) == []


def test_ray_accepts_the_stack_and_opens_nothing(aws):
    from ray.autoscaler._private.aws.config import bootstrap_aws
    from ray.autoscaler._private.util import prepare_config

    ec2, cloudformation = aws("ec2"), aws("cloudformation")
    first, second = ec2.describe_subnets()["Subnets"][:2]
    values = {"VPC": first["VpcId"], "SUBNET": first["SubnetId"], "OTHER_SUBNET": second["SubnetId"]}
    values["ADDRESS"] = ADDRESS
    given = [each.split("=") for each in documented("cloudformation deploy").split() if "=" in each]
    cloudformation.create_stack(
        StackName="cdcls",
        TemplateBody=(ROOT / "deploy/aws.yaml").read_text(),
        Parameters=[{"ParameterKey": key, "ParameterValue": values[name]} for key, name in given],
    )
    (stack,) = cloudformation.describe_stacks()["Stacks"]
    outputs = {output["OutputKey"]: output["OutputValue"] for output in stack["Outputs"]}
    blanks = {
        "AMI": ec2.describe_images(Owners=["amazon"])["Images"][0]["ImageId"],
        "GROUP_ID": outputs["GroupId"],
        "FIRST_SUBNET": first["SubnetId"],
        "SECOND_SUBNET": second["SubnetId"],
        "EFS_DNS_NAME": outputs["EfsDnsName"],
    }
    text = filled((ROOT / "cluster.yaml").read_text(), {f"REPLACE_WITH_{key}": each for key, each in blanks.items()})
    config = bootstrap_aws(prepare_config(yaml.safe_load(text)))

    assert "REPLACE" not in json.dumps(config)
    for kind in config["available_node_types"].values():
        assert kind["node_config"]["SecurityGroupIds"] == [outputs["GroupId"]]
        assert set(kind["node_config"]["SubnetIds"]) == {first["SubnetId"], second["SubnetId"]}
    groups = {group["GroupId"]: group["IpPermissions"] for group in ec2.describe_security_groups()["SecurityGroups"]}
    assert "/0" not in json.dumps(groups)
    admitted = {
        (rule.get("FromPort") if rule["IpProtocol"] == "tcp" else "all", source.get("CidrIp") or source["GroupId"])
        for rule in groups[outputs["GroupId"]]
        for source in rule["IpRanges"] + rule["UserIdGroupPairs"]
    }
    assert admitted == {(22, f"{ADDRESS}/32"), ("all", outputs["GroupId"])}

    efs, volume = aws("efs"), outputs["EfsDnsName"].partition(".")[0]
    mounts = efs.describe_mount_targets(FileSystemId=volume)["MountTargets"]
    assert {mount["SubnetId"] for mount in mounts} == {first["SubnetId"], second["SubnetId"]}
    for mount in mounts:
        admitting = efs.describe_mount_target_security_groups(MountTargetId=mount["MountTargetId"])
        assert admitting["SecurityGroups"] == [outputs["GroupId"]]
