#!/bin/bash
# Adds a worker on each node to the pool that TUNEQUEUE_URL and TUNEQUEUE_PASSWORD_FILE name.
# The job ends when they have had nothing to do for five minutes. See docs/how-to/clusters.md.
#
#   sbatch --nodes=2 --gpus-per-node=4 --cpus-per-task=16 workers.sbatch [flags of `tunequeue worker`]
#
#SBATCH --job-name=tunequeue-workers
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Slurm signals every process of a step, trials too. They ignore URG, where TERM or USR1 would end them unsaved.
#SBATCH --signal=URG@180
set -euo pipefail

: "${TUNEQUEUE_URL:?is not set. Export it before sbatch, to name the pool that these workers join.}"
export TUNEQUEUE_GRACE=${TUNEQUEUE_GRACE:-120} # below the seconds in --signal
export TUNEQUEUE_EXIT_WHEN_IDLE=${TUNEQUEUE_EXIT_WHEN_IDLE:-300}

worker() {
    export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-} CUDA_DEVICE_ORDER=PCI_BUS_ID # if none was granted, none
    trap 'kill $!; wait $!; exit' URG TERM
    tunequeue worker --name "$SLURMD_NODENAME-$SLURM_JOB_ID" --cpu-slots "${TUNEQUEUE_CPU_SLOTS:-$SLURM_CPUS_ON_NODE}" "$@" &
    wait $!
}

# One that leaves does not end the others.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 bash -c "$(declare -f worker); worker \"\$@\"" - "$@"
