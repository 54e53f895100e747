#!/bin/bash
# Trains over as many Slurm jobs as it takes. The arguments are those of `acctrain train`, after the run folder:
#
#   sbatch --time 4:00:00 --gpus 2 recipes/slurm.sbatch runs/tickets text-classification --recipe.train tickets.csv
#
# acctrain reads the job's deadline from Slurm. A run that paused for it is queued again. One that failed, finished,
# or was paused by a person is not. Slurm itself requeues a preempted job.
#SBATCH --job-name=acctrain
#SBATCH --nodes=1
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run=$1
shift
acctrain train "$@" --output-dir "$run" --processes "${PROCESSES:-${SLURM_GPUS_ON_NODE:-1}}" &
# Slurm ends the job once this script exits, so on a signal it has to wait for the checkpoint.
trap 'kill -TERM $! 2>/dev/null || true; wait $!; exit' TERM USR1
wait $!

if grep -q '"stop_reason": "time_limit"' "$run/result.json"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
