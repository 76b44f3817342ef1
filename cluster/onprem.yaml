# A list of your own machines. From the folder above this one:
#   ray up cluster/onprem.yaml
# Each needs SSH, rsync, Python 3.11 or newer (the same version on all), and its GPU driver.
# Where g++, Python's headers or venv are missing, the user needs sudo without a password.
# Ray's ports are open to the network between them, so use one that you trust.
metadata:
  # ---- Fill in these. Nothing below this block needs to change. ----
  head: &head FILL_IN_HEAD_ADDRESS
  workers: &workers [FILL_IN_WORKER_ADDRESS]
  user: &user FILL_IN_SSH_USER
  key: &key ~/.ssh/id_ed25519   # Ray copies it to the head, so make one for this cluster alone.
  # ---- End of what to fill in. ----

cluster_name: langdit

provider:
  type: local
  head_ip: *head
  worker_ips: *workers

auth:
  ssh_user: *user
  ssh_private_key: *key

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

# The dashboard listens on loopback, so `ray dashboard cluster/onprem.yaml` is the only way to it.
# `ray job stop` waits long enough for the runs to write their checkpoints.
# Ray's second autoscaler would start one worker fewer than the list has.
head_start_ray_commands:
  - source ~/langdit-env/bin/activate && ray stop
  - >-
    source ~/langdit-env/bin/activate && ulimit -n 65536 &&
    RAY_enable_autoscaler_v2=0 RAY_JOB_STOP_WAIT_TIME_S=360 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - source ~/langdit-env/bin/activate && ray stop
  - source ~/langdit-env/bin/activate && ulimit -n 65536 && ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
