#!/usr/bin/env bash
# A search under a job time limit. It queues itself again until the study is finished.
#
#   sbatch deploy/slurm.sbatch paper --out runs/paper
#   sbatch --nodes=2 deploy/slurm.sbatch paper --out runs/paper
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

# On one node cdcls starts a Ray of its own, on loopback. Several nodes need one that they share.
if [ "${SLURM_JOB_NUM_NODES:-1}" -gt 1 ]; then
    export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
    # Other users can reach these nodes' ports, so Ray asks for a token.
    RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
    export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
    head=$(hostname)
    port=$((20000 + SLURM_JOB_ID % 10000))
    export RAY_ADDRESS=$head:$port
    size=(--block --num-cpus="$SLURM_CPUS_PER_TASK")
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes=1 --ntasks=1 --nodelist="$head" ray start --head --port="$port" --include-dashboard=false "${size[@]}" &
    for _ in $(seq 60); do ray health-check --address="$RAY_ADDRESS" 2>/dev/null && break; sleep 2; done
    srun --nodes="$others" --ntasks="$others" --exclude="$head" ray start --address="$RAY_ADDRESS" "${size[@]}" &
fi

cdcls search "$@" &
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
