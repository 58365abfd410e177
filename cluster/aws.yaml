# `ray up cluster/aws.yaml`: a CPU head, spot GPU workers and a training node, which scale from zero.
# Fill in REGISTRY, AMI_ID, EFS_ID, SECURITY_GROUP and INSTANCE_PROFILE. docs/cluster.md has the steps.
cluster_name: volcano-ray
auth_mode: token
max_workers: 9
upscaling_speed: 2.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/volcano-ray:0.1.0
  container_name: volcano-ray
  pull_before_run: true
  run_options:
    - --ulimit nofile=65536:65536
    - --volume /mnt/shared:/mnt/shared
    - --volume /mnt/shared/runs:/root/volcano-ray/runs # so that results outlive the head

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}
    max_workers: 0
    node_config:
      InstanceType: m6i.xlarge
      ImageId: AMI_ID # Ubuntu with Docker, NVIDIA's container toolkit and driver 580 or later
      SecurityGroupIds: [SECURITY_GROUP]
      IamInstanceProfile: {Name: INSTANCE_PROFILE}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    resources: {CPU: 8, GPU: 1}
    min_workers: 0
    max_workers: 8
    node_config:
      InstanceType: g6e.2xlarge # one L40S, 48 GB
      ImageId: AMI_ID
      SecurityGroupIds: [SECURITY_GROUP]
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: INSTANCE_PROFILE}
  training: # only `train` asks for this resource
    resources: {CPU: 96, GPU: 8, training: 8}
    labels: {kept-for: training} # which other jobs avoid
    min_workers: 0
    max_workers: 1
    node_config:
      InstanceType: p4d.24xlarge # eight A100s of 40 GB on NVLink, and 1,152 GB
      ImageId: AMI_ID
      SecurityGroupIds: [SECURITY_GROUP]
      BlockDeviceMappings: *disk
      IamInstanceProfile: {Name: INSTANCE_PROFILE}

initialization_commands:
  - sudo apt-get update && sudo apt-get install --yes nfs-common
  - sudo mkdir -p /mnt/shared
  - mountpoint -q /mnt/shared || sudo mount -t nfs4 -o nfsvers=4.1,hard EFS_ID.efs.us-west-2.amazonaws.com:/ /mnt/shared
  - sudo mkdir -p /mnt/shared/runs

setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - cd /opt/volcano-ray && ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - cd /opt/volcano-ray && ray start --address=$RAY_HEAD_IP:6379
