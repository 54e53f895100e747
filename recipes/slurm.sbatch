#!/bin/bash
# Trains over as many Slurm jobs as it takes. The arguments are those of `acctrain train`, after the run's folder or URL:
#
#   sbatch --time 4:00:00 --gpus 2 recipes/slurm.sbatch runs/tickets text-classification --recipe.train tickets.csv
#   sbatch --time 4:00:00 --nodes 2 --gpus-per-node 8 --cpus-per-task 64 --mem 512G recipes/slurm.sbatch s3://...
#
# Each node runs a process for each of its GPUs, or PROCESSES of them, and they share its cores and memory.
# acctrain reads the job's deadline from Slurm. A run that paused for it is queued again. One that failed, finished,
# or was paused by a person is not. Slurm itself requeues a preempted job.
#SBATCH --job-name=acctrain
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run=$1
shift
processes=${PROCESSES:-${SLURM_GPUS_ON_NODE:-$SLURM_NTASKS_PER_NODE}}
if ((SLURM_JOB_NUM_NODES == 1)); then  # acctrain's own launcher can also restart workers: see --max-restarts.
    acctrain train "$@" --output-dir "$run" --processes "$processes" &
else
    cores=$((SLURM_CPUS_ON_NODE > processes ? SLURM_CPUS_ON_NODE / processes : 1))
    srun --ntasks=$((SLURM_JOB_NUM_NODES * processes)) --ntasks-per-node="$processes" --cpus-per-task="$cores" \
        acctrain train "$@" --output-dir "$run" &
fi
# Slurm ends the job once this script exits, so on a signal it has to wait for the checkpoint. srun passes SIGUSR1 on
# to its tasks, where a SIGTERM would make it kill them.
trap 'kill -USR1 $! 2>/dev/null || true; wait $!; exit' TERM USR1
wait $!

if [[ $(acctrain status "$run") == *"paused (time_limit)"* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
