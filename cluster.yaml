# A Ray cluster on AWS: a small CPU head, and spot GPU workers that come and go with the search.
# Create deploy/aws.yaml's stack, fill in the REPLACE_ values, run `make wheel`, then `ray up cluster.yaml`.
# See docs/clusters.md.
cluster_name: cdcls
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# PyTorch's wheels bring their own CUDA libraries, so the CPU image serves GPU nodes too.
docker:
  image: rayproject/ray:2.61.0-py311
  container_name: cdcls
  run_options:
    - --env NVIDIA_VISIBLE_DEVICES=all
    - --env NVIDIA_DRIVER_CAPABILITIES=compute,utility
    - --env CDCLS_DATA=s3://REPLACE_WITH_BUCKET/data
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9

head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: {CPU: 0}  # it runs the driver, and no trials
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image REPLACE_WITH_AMI  # Ubuntu with Docker, NVIDIA's container toolkit and its driver 580 or later
      # Ray leaves a group alone only if it is named here. To any other it adds a rule that opens SSH to the world.
      SecurityGroupIds: &group [REPLACE_WITH_GROUP_ID]
      IamInstanceProfile: {Arn: REPLACE_WITH_HEAD_PROFILE}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *image
      SecurityGroupIds: *group
      IamInstanceProfile: {Arn: REPLACE_WITH_WORKER_PROFILE}
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/cdcls/dist: ./dist

# Every command is given, because the defaults install a nightly Ray and open its dashboard to all interfaces.
setup_commands:
  - sudo apt-get update -q && sudo apt-get install -qy --no-install-recommends g++  # for torch.compile
  - bash ~/cdcls/dist/install.sh python
head_setup_commands:
  - pip install boto3==1.43.11
worker_setup_commands: []

# `ray up` sets PYTHONWARNINGS to hide all warnings, which the trials would inherit.
head_start_ray_commands:
  - ray stop
  - PYTHONWARNINGS= ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - PYTHONWARNINGS= ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
