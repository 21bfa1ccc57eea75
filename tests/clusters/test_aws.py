"""deploy/aws.yaml and cluster.yaml against moto, which answers for AWS inside this process."""

import json

import pytest
import yaml

from tests.clusters.manual import documented, filled
from tests.toys import ROOT

REGION, ADDRESS = "us-west-2", "198.51.100.7"


@pytest.fixture
def aws(on_request, monkeypatch, tmp_path):
    import boto3
    import moto

    monkeypatch.delenv("AWS_ENDPOINT_URL")  # moto knows each service by its usual address, and answers in its place
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray writes a key there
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
    values = {"VPC": ec2.describe_vpcs()["Vpcs"][0]["VpcId"], "BUCKET": "lab", "ADDRESS": ADDRESS}
    given = [each.split("=") for each in documented("cloudformation deploy").split() if "=" in each]
    cloudformation.create_stack(
        StackName="cdcls",
        Capabilities=["CAPABILITY_IAM"],
        TemplateBody=(ROOT / "deploy/aws.yaml").read_text(),
        Parameters=[{"ParameterKey": key, "ParameterValue": values[name]} for key, name in given],
    )
    (stack,) = cloudformation.describe_stacks()["Stacks"]
    outputs = {output["OutputKey"]: output["OutputValue"] for output in stack["Outputs"]}
    blanks = {
        "AMI": ec2.describe_images(Owners=["amazon"])["Images"][0]["ImageId"],
        "GROUP_ID": outputs["GroupId"],
        "BUCKET": "lab",
        "HEAD_PROFILE": outputs["HeadProfile"],
        "WORKER_PROFILE": outputs["WorkerProfile"],
    }
    text = filled((ROOT / "cluster.yaml").read_text(), {f"REPLACE_WITH_{key}": each for key, each in blanks.items()})
    config = bootstrap_aws(prepare_config(yaml.safe_load(text)))

    assert "REPLACE" not in json.dumps(config)
    for kind in config["available_node_types"].values():
        assert kind["node_config"]["SecurityGroupIds"] == [outputs["GroupId"]]
        assert kind["node_config"]["SubnetIds"]
    groups = {group["GroupId"]: group["IpPermissions"] for group in ec2.describe_security_groups()["SecurityGroups"]}
    assert "/0" not in json.dumps(groups)
    admitted = {
        (rule.get("FromPort") if rule["IpProtocol"] == "tcp" else "all", source.get("CidrIp") or source["GroupId"])
        for rule in groups[outputs["GroupId"]]
        for source in rule["IpRanges"] + rule["UserIdGroupPairs"]
    }
    assert admitted == {(22, f"{ADDRESS}/32"), ("all", outputs["GroupId"])}

    iam = aws("iam")
    assert len(iam.list_roles()["Roles"]) == 2  # Ray has added none of its own
    profile = config["available_node_types"]["gpu"]["node_config"]["IamInstanceProfile"]["Arn"]
    assert profile == outputs["WorkerProfile"]
    template = yaml.safe_load((ROOT / "deploy/aws.yaml").read_text())["Resources"]
    assert template["WorkerProfile"]["Properties"]["Roles"] == [{"Ref": "WorkerRole"}]
    (role,) = [each["RoleName"] for each in iam.list_roles()["Roles"] if "WorkerRole" in each["RoleName"]]
    assert not iam.list_role_policies(RoleName=role)["PolicyNames"]
    assert template["WorkerRole"]["Properties"]["ManagedPolicyArns"] == [{"Ref": "UseBucket"}]
    statements = template["UseBucket"]["Properties"]["PolicyDocument"]["Statement"]
    assert [each["Resource"]["Fn::Sub"].partition(":s3:::")[2] for each in statements] == ["${Bucket}", "${Bucket}/*"]
