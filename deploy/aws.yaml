# CloudFormation: the security group and the two roles that cluster.yaml names. See docs/clusters.md.
AWSTemplateFormatVersion: "2010-09-09"
Description: A security group that admits SSH from one address, and roles that may use one bucket.

Parameters:
  Vpc:
    Type: AWS::EC2::VPC::Id
  Bucket:
    Type: String
    Description: The name of your bucket for the data and the studies.
    AllowedPattern: '[a-z0-9.-]{3,63}'
  YourAddress:
    Type: String
    Description: The public IPv4 address of the machine that runs `ray up`.
    AllowedPattern: '[1-9]\d{0,2}(\.\d{1,3}){3}'

Resources:
  Group:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: cdcls nodes
      VpcId: {Ref: Vpc}
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Fn::Sub: "${YourAddress}/32"}}
  WithinGroup:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Fn::GetAtt: [Group, GroupId]}
      SourceSecurityGroupId: {Fn::GetAtt: [Group, GroupId]}
      IpProtocol: "-1"
  UseBucket:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}"}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}/*"}
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: UseBucket}]
  HeadRole:  # Ray's own would reach every bucket, and could not give the workers their role
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: UseBucket}, {Fn::Sub: "arn:${AWS::Partition}:iam::aws:policy/AmazonEC2FullAccess"}]
      Policies:
        - PolicyName: start-workers
          PolicyDocument:
            Version: "2012-10-17"
            Statement: [{Effect: Allow, Action: [iam:PassRole], Resource: {Fn::GetAtt: [WorkerRole, Arn]}}]
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [{Ref: HeadRole}]
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [{Ref: WorkerRole}]

Outputs:
  GroupId:
    Value: {Fn::GetAtt: [Group, GroupId]}
  HeadProfile:
    Value: {Fn::GetAtt: [HeadProfile, Arn]}
  WorkerProfile:
    Value: {Fn::GetAtt: [WorkerProfile, Arn]}
