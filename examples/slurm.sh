#!/bin/bash
# Runs a command as a Slurm job that saves two minutes before its time limit, requeues itself and goes on:
#   sbatch --time=4:00:00 examples/slurm.sh traxel train-rl --config_file=ppo_hopper --output_dir=runs/hopper

#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

job=${SLURM_JOB_ID:?is not set. Submit this script with sbatch.}
: "${1:?is missing. Give the command after the name of this script.}"
# The plain id of an array's last job names the whole array.
[[ $SLURM_ARRAY_JOB_ID ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

"$@" &
pid=$! n_warnings=0

# The first SIGTERM makes Traxel save, and a second would cut that short. So Slurm's own, which reaches every process
# of the job, is not passed on. A warning can interrupt the trap of the one before, so it is counted before the kill.
trap 'is_signalled=1; ((n_warnings++)) || kill -TERM "$pid"' USR1
trap 'is_signalled=1' TERM

is_signalled=1
while [[ $is_signalled ]]; do # A signal ends `wait` early.
    is_signalled=
    wait "$pid"
    status=$?
done

# 143 is an end by SIGTERM. A job that has finished, failed or been cancelled stays ended.
if ((n_warnings && status == 143)); then
    exec scontrol requeue "$job"
fi
exit "$status"
