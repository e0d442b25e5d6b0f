#!/usr/bin/env bash
# The batch script that slurm.sh submits: slurm-job.sh LAUNCH_FOLDER STATE_FOLDER OUT RETRIES PARTS COMMAND...
# Slurm runs a copy of this file, which therefore cannot find its neighbours by itself.
# shellcheck source-path=SCRIPTDIR
source "$1/common.sh"

state=$2 out=$3 retries=$4 parts=$5 job=$SLURM_JOB_ID
shift 5
if ((parts)); then
  set -- "$@" --part "$SLURM_ARRAY_TASK_ID/$parts"
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

# The warning before the time limit reaches only the tasks. A signal to this shell means that the job was cancelled,
# or that Slurm is requeueing it already.
trap 'exit 143' TERM

# srun gives the highest status of its tasks. One task's 2 must outrank the crashes of its peers, so it travels as 250.
# shellcheck disable=SC2016  # for the inner shell to expand
srun --kill-on-bad-exit=0 --wait="$grace" ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
  bash -c 'source "$0"; relay "$@" || exit $(($? == 2 ? 250 : $?))' "$launch/common.sh" "$@" && status=0 || status=$?
((status != 250)) || status=2

# SLURM_RESTART_COUNT never resets, and includes preemptions. So the job counts its own retries since its last progress.
step=$(printf '%s\n' "$out"/checkpoints/* | newest_step) reached=0 retried=0
[[ ! -s $state/$job.retries ]] || read -r reached retried <"$state/$job.retries" || true
((step <= reached)) || reached=$step retried=0
if should_retry "$status" "$retried"; then
  echo "$reached $((retried + 1))" >"$state/$job.retries" || true # the storage may be what failed
  scontrol requeue "$job"
fi
exit "$status"
