#!/usr/bin/env bash
# Runs a sweep on a Slurm allocation, and requeues itself at the time limit until the sweep is done.
# Submit it with langdit's environment active. What follows the script's name goes to `langdit sweep run`:
#
#   sbatch --nodes 2 --gpus-per-node 8 --cpus-per-task 32 --time 24:00:00 \
#     cluster/slurm.sbatch ladder --scale paper --name paper --workspace /shared/runs
#
#SBATCH --job-name=langdit
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

at_limit="" # The second at which the notice came.
sweep=""
trap 'at_limit=$SECONDS' USR1

requeue() {
  if [[ -z $sweep || $at_limit -lt 180 ]] && ((${SLURM_RESTART_COUNT:-0} >= 3)); then
    echo "error: the notice of the time limit comes after $at_limit s, which leaves no time to train, so the job is" \
      "not requeued again. Give sbatch more --time, or a shorter notice such as --signal B:USR1@120." >&2
    exit 2
  fi
  echo "The time limit is near, so the job goes back into the queue." >&2
  trap '' TERM # Slurm ends a job that is requeued.
  scontrol requeue "$SLURM_JOB_ID"
}

# Slurm sends TERM at the limit itself, even if a checkpoint is still being written, and for scancel.
on_term() {
  local job
  job=$(scontrol show job "$SLURM_JOB_ID") || true
  if [[ -n $at_limit && ($job == *Reason=TimeLimit* || ! $job =~ JobState=(COMPLETING|CANCELLED)) ]]; then
    requeue
  fi
  exit 143
}
trap on_term TERM

for word in "$@"; do
  if [[ $word == --retrain || $word == --retrain=* ]]; then
    echo "error: --retrain would start over at every requeue. Remove the study with 'langdit rm' instead." >&2
    exit 2
  fi
done

# Other users share these nodes' network. The token travels in the environment, never on a command line.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
unset RAY_ADDRESS

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
on_node() {
  local cores=${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}
  srun --nodes=1 --ntasks=1 --nodelist="$1" --overlap "${cores:---whole}" "${@:2}"
}
if ((${#nodes[@]} == 1)); then
  head=127.0.0.1
  export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo # Loopback only.
else
  # On Debian and Ubuntu a node's own name means loopback, so another node is asked.
  head=$(on_node "${nodes[1]}" getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}')
fi
port=$(python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')

# Runs on each node. Ray would count the machine's cores and GPUs, and not the job's.
start_ray() {
  scratch=$1 stay=$HOME
  mkdir -p "$scratch/home"
  temporary=$(mktemp -d -t langdit-XXXXXX) # Workers are killed, so they cannot delete their own files.
  trap 'rm -rf "$scratch" "$temporary"' EXIT
  # With this file in its home, Ray does not ask three clouds for their metadata.
  echo '{}' >"$scratch/home/ray_bootstrap_config.yaml"
  find "$stay" -mindepth 1 -maxdepth 1 -name '.*' -exec ln -s -t "$scratch/home" {} +
  HOME=$scratch/home TMPDIR=$temporary ray start --block --disable-usage-stats \
    --num-cpus="${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_ON_NODE:-1}}" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" \
    --object-store-memory=100000000 --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 "${@:2}"
}
scratch=$(mktemp -d /tmp/langdit-XXXXXX) # Ray's socket paths must stay short.
trap 'rm -rf "$scratch"' EXIT
starter=(bash -c "$(declare -f start_ray); start_ray \"\$@\"" start_ray "$scratch")

# Waits for one node of Ray for each of the steps, whose process ids it is given.
await_nodes() {
  python - "$head" "$port" "$@" <<'PYTHON'
import socket, sys, time
import psutil
from ray._raylet import GcsClient

host, port, *steps = sys.argv[1:]
wanted, deadline = len(steps), time.monotonic() + 600
while time.monotonic() < deadline:
    if not all(psutil.pid_exists(int(step)) for step in steps):
        sys.exit("error: Ray ended on a node as it started. Its messages are above.")
    try:
        socket.create_connection((host, int(port)), 5).close()  # Ray's own client would wait for minutes.
        if len(GcsClient(f"{host}:{port}").get_all_node_info()) >= wanted:
            sys.exit()
    except Exception:  # The head is not up yet.
        pass
    time.sleep(1)
sys.exit(f"error: Ray did not start on {wanted} node(s) in ten minutes. Its messages are above.")
PYTHON
}

on_node "${nodes[0]}" "${starter[@]}" --head --node-ip-address="$head" --port="$port" --include-dashboard=false \
  --temp-dir="$scratch" &
steps=($!)
await_nodes "${steps[@]}"
for node in "${nodes[@]:1}"; do
  on_node "$node" "${starter[@]}" --address="$head:$port" &
  steps+=($!)
done
await_nodes "${steps[@]}"

status=130
if [[ -z $at_limit ]]; then
  langdit sweep run "$@" --address "$head:$port" &
  sweep=$!
  trap 'at_limit=$SECONDS; kill -TERM "$sweep"' USR1
  # The signal ends a wait early, and the sweep then takes a moment to write its checkpoints.
  while
    wait "$sweep" && status=0 || status=$?
    kill -0 "$sweep" 2>/dev/null
  do :; done
fi

if [[ -n $at_limit ]] && ((status >= 128)); then
  requeue
fi
exit "$status"
