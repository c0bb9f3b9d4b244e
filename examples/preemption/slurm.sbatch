#!/usr/bin/env bash
# One node under Slurm. The job saves before its time limit or a preemption, and goes on when it runs again.
#
#   sbatch examples/preemption/slurm.sbatch FLAGS     # from the repository's root, with the flags of train.py
#
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@660
set -uo pipefail
folder=${FOLDER:-runs/$SLURM_JOB_ID} # a requeued job keeps its id

# The grace period must cover the training of one round and a save, and end before Slurm kills the job.
RAY_ADDRESS=local "${PYTHON:-python3}" train.py --run-dir "$folder" --load "$folder/ckpt" --save "$folder/ckpt" \
    --save-interval 20 --keep-checkpoints 2 --use-fault-tolerance --preemption-grace-seconds 600 "$@" &
driver=$!

# SIGUSR1 announces the time limit. SIGTERM is a preemption, after which Slurm requeues the job itself, or scancel.
out_of_time=false
trap 'out_of_time=true; kill -USR1 $driver' USR1
trap 'kill -TERM $driver' TERM
while kill -0 $driver 2>/dev/null; do wait $driver; done # a signal ends each wait early
wait $driver
code=$?

if $out_of_time && ((code == 130)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
