# A small CPU head and GPU workers that scale from zero, on AWS. From the folder above this one:
#   ray up cluster/gpu.yaml
metadata:
  # ---- Fill in these. Nothing below this block needs to change. ----
  region: &region us-east-1
  # The group limits SSH to the range that you name here. Make it once, with the nodes' access to your bucket:
  #   aws cloudformation deploy --region us-east-1 --stack-name langdit --template-file cluster/aws-access.yaml \
  #     --capabilities CAPABILITY_NAMED_IAM --parameter-overrides SshRange=YOUR_ADDRESS/32 Bucket=YOUR_BUCKET
  #   aws cloudformation describe-stacks --region us-east-1 --stack-name langdit --query 'Stacks[0].Outputs'
  security_group: &security_group FILL_IN_SECURITY_GROUP_ID
  # An Ubuntu image with NVIDIA's driver and Python 3.11 or newer. Ids differ by region and date, so look it up:
  #   aws ec2 describe-images --region us-east-1 --owners amazon --query 'sort_by(Images, &CreationDate)[-1].ImageId' \
  #     --filters 'Name=name,Values=Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)*' Name=architecture,Values=x86_64
  image: &image FILL_IN_IMAGE_ID
  gpu_instance: &gpu_instance p5.48xlarge   # 8 H100s. For --scale gpu, g6e.xlarge has one smaller GPU.
  most_gpu_nodes: &most_gpu_nodes 1
  market: &market {}                        # {MarketType: spot} for spot workers.
  # If one run spans nodes, they should stand together and exchange gradients over EFA. Make the placement group once,
  # and choose a subnet in a zone that has your instance type. The last command prints the value to put here:
  #   aws ec2 create-placement-group --region us-east-1 --group-name langdit --strategy cluster
  #   aws ec2 describe-subnets --region us-east-1 --query 'Subnets[].[SubnetId,AvailabilityZone]'
  #   python cluster/efa.py cluster/gpu.yaml YOUR_SUBNET_ID
  network: &network
    {SecurityGroupIds: [*security_group]}
  # ---- End of what to fill in. ----

cluster_name: langdit
max_workers: *most_gpu_nodes
idle_timeout_minutes: 10   # For workers. The head runs, and is billed, until `ray down`.

provider:
  type: aws
  region: *region
  cache_stopped_nodes: false   # Stopped nodes would keep their disks, and go on costing.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}   # It prepares data and drives the trials, and trains nothing.
    max_workers: 0
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: *image
      # Not provider.security_group: to a group of its own, Ray always adds a rule that opens SSH to everyone.
      SecurityGroupIds: [*security_group]
      IamInstanceProfile: {Name: langdit-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3, DeleteOnTermination: true}}
  gpu:
    resources: {}   # Ray takes them from the instance type.
    min_workers: 0
    max_workers: *most_gpu_nodes
    node_config:
      InstanceType: *gpu_instance
      ImageId: *image
      <<: *network
      IamInstanceProfile: {Name: langdit-worker}
      InstanceMarketOptions: *market
      BlockDeviceMappings: *disk

file_mounts:
  ~/langdit-source/langdit: ./langdit
  ~/langdit-source/sweeps: ./sweeps
  ~/langdit-source/cluster: ./cluster
  ~/langdit-source/pyproject.toml: ./pyproject.toml
  ~/langdit-source/constraints.txt: ./constraints.txt
  ~/langdit-source/README.md: ./README.md
  ~/langdit-source/LICENSE: ./LICENSE
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - bash ~/langdit-source/cluster/setup.sh
head_setup_commands: []
worker_setup_commands: []

# The dashboard listens on loopback, so `ray dashboard cluster/gpu.yaml` is the only way to it.
# `ray job stop` waits long enough for the runs to write their checkpoints.
head_start_ray_commands:
  - source ~/langdit-env/bin/activate && ray stop
  - >-
    source ~/langdit-env/bin/activate && ulimit -n 65536 &&
    RAY_JOB_STOP_WAIT_TIME_S=360 ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - source ~/langdit-env/bin/activate && ray stop
  - source ~/langdit-env/bin/activate && ulimit -n 65536 && ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
  - >-
    source ~/langdit-env/bin/activate &&
    (setsid nohup bash ~/langdit-source/cluster/spot-notice.sh $RAY_HEAD_IP:6379 >/tmp/spot-notice.log 2>&1 </dev/null &)
