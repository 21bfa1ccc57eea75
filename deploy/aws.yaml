# CloudFormation: the security group and the shared volume that cluster.yaml names. See docs/clusters.md.
AWSTemplateFormatVersion: "2010-09-09"
Description: A security group that admits SSH from one address, and an EFS volume for the nodes in that group.

Parameters:
  Vpc:
    Type: AWS::EC2::VPC::Id
  FirstSubnet:
    Type: AWS::EC2::Subnet::Id
  SecondSubnet:
    Type: AWS::EC2::Subnet::Id
    Description: In another availability zone than the first.
  YourAddress:
    Type: String
    Description: The public IPv4 address of the machine that runs `ray up`.
    AllowedPattern: '[1-9]\d{0,2}(\.\d{1,3}){3}'

Resources:
  Group:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: cdcls nodes and their volume
      VpcId: {Ref: Vpc}
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Fn::Sub: "${YourAddress}/32"}}
  WithinGroup:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Fn::GetAtt: [Group, GroupId]}
      SourceSecurityGroupId: {Fn::GetAtt: [Group, GroupId]}
      IpProtocol: "-1"
  Volume:
    Type: AWS::EFS::FileSystem
    DeletionPolicy: Retain  # it holds the data and the studies
    UpdateReplacePolicy: Retain
    Properties:
      Encrypted: true
      ThroughputMode: elastic
  FirstMount:
    Type: AWS::EFS::MountTarget
    Properties:
      FileSystemId: {Ref: Volume}
      SubnetId: {Ref: FirstSubnet}
      SecurityGroups: [{Fn::GetAtt: [Group, GroupId]}]
  SecondMount:
    Type: AWS::EFS::MountTarget
    Properties:
      FileSystemId: {Ref: Volume}
      SubnetId: {Ref: SecondSubnet}
      SecurityGroups: [{Fn::GetAtt: [Group, GroupId]}]

Outputs:
  GroupId:
    Value: {Fn::GetAtt: [Group, GroupId]}
  EfsDnsName:
    Value: {Fn::Sub: "${Volume}.efs.${AWS::Region}.amazonaws.com"}
