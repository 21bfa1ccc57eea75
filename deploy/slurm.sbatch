#!/usr/bin/env bash
# A study under a job time limit. It queues itself again until the study is finished.
#
#   sbatch deploy/slurm.sbatch paper --out runs/paper
#   sbatch --nodes=2 deploy/slurm.sbatch ablate components --out runs/components
#
# The first argument may be search, ablate or train. Without one, it is a search.
#
# Submit it from an environment that has cdcls, in a folder that all nodes share.
#SBATCH --job-name=cdcls
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

fail() {
    echo "Error: $1" >&2
    exit 1
}

# The pixel cache is large and a home folder has a quota, so it goes to each node's own disk.
if [ -z "${CDCLS_CACHE:-}" ]; then
    export CDCLS_CACHE=${TMPDIR:-/tmp}/cdcls-cache-$UID
    srun install -d -m 700 "$CDCLS_CACHE" || fail "$CDCLS_CACHE cannot be made on every node. Set CDCLS_CACHE."
fi

# Starts Ray on so many nodes, in a step that lasts as long as the job. Each prints the cluster's address once it is up.
start_ray() {
    local count=$1 where=$2 role=$3 step
    exec {step}< <(
        srun --nodes="$count" --ntasks="$count" "$where" --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
            python -P -m search.runner.node "$role" --num-cpus="$SLURM_CPUS_PER_TASK"
    )
    for _ in $(seq "$count"); do
        read -r -t 600 -u "$step" RAY_ADDRESS || fail "Ray did not start on every node of \`srun $where\`. See above."
    done
    export RAY_ADDRESS
}

# On one node cdcls starts a Ray of its own, on loopback. Several nodes need one that they share.
if [ "${SLURM_JOB_NUM_NODES:-1}" -gt 1 ]; then
    # Other users can reach these nodes' ports, so Ray asks for a token.
    RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
    export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
    start_ray 1 --nodelist="$SLURMD_NODENAME" --head
    start_ray $((SLURM_JOB_NUM_NODES - 1)) --exclude="$SLURMD_NODENAME" --address="$RAY_ADDRESS"
fi

case ${1:-} in
    search | ablate | train) ;;
    *) set -- search "$@" ;;
esac
cdcls "$@" &
driver=$!
warned=false
trap 'warned=true; kill -USR1 "$driver"' USR1
wait "$driver"
status=$?
if $warned; then
    wait "$driver"  # the first wait ended with the signal, not with the driver
    status=$?
    [ "$status" -eq 0 ] || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
