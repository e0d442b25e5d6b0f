#!/usr/bin/env bash
# Rents a TPU VM or pod, trains on it, brings it back when it is preempted, and deletes it at the end.
#
#   tpu.sh up CONFIG --data gs://B/DATA --out gs://B/RUN [--init gs://B/BUNDLE] [key=value ...]
#             --project P --zone Z --target v6e-64 [--spot] [--queued] [--retries 10] [--keep]
#             [--preemptions 100] [--cache-gb 50] [--skip-plan] [-- flags for gcloud's create]
#   tpu.sh status|logs|down --out gs://B/RUN --project P --zone Z [--worker N|all] [--tail 50]
#
# `up` watches until the run ends; run it again to go on watching. --dry-run prints the commands instead.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/buckets.sh"

project='' zone='' spot='' queued='' keep='' worker='' preemptions=100
states='' # what `host.sh status` last said, a line for each host that answered
idle=''   # set while the pod is known not to be training
rented='' # set once there has been a pod

tpus() { run gcloud compute tpus "$@" --project="$project" --zone="$zone" --quiet; }
remote() { tpus tpu-vm ssh "$name" --worker="$1" --command="$2" </dev/null; }
host() { remote "$1" "$(quote vmmoe/launch/host.sh "${@:2}" --out "$out")"; }
pause() { run sleep 60; }

# Unlike `describe`, a listing tells a missing pod (no output) from a failed request.
state_in() {
  tpus "$1" list --format="value(name.basename(),$2)" | awk -v name="$name" '$1 == name { print $2 }'
}
request_state() { dry_answer=${queued:+$name ACTIVE} state_in queued-resources state.state; }
node_state() { dry_answer="$name READY" state_in tpu-vm state; }

pod_state() {
  local request
  request=$(request_state) || return
  if [[ $request && $request != ACTIVE ]]; then echo "$request"; else node_state; fi
}

gone() { [[ $1 =~ ^(|PREEMPTED|TERMINATED|STOPPED|HIDDEN|SUSPENDED|FAILED)$ ]]; }

create_pod() {
  local type=$target runtime=v2-alpha-tpuv6e
  [[ $target != v5e-* ]] || type=v5litepod-${target#v5e-} runtime=v2-alpha-tpuv5-lite
  local flags=(--accelerator-type="$type" ${spot:+--spot} "${passed[@]}")
  if [[ $queued ]]; then
    tpus queued-resources create "$name" --node-id="$name" --runtime-version="$runtime" "${flags[@]}"
  else
    tpus tpu-vm create "$name" --version="$runtime" "${flags[@]}"
  fi
}

delete_pod() {
  local request node
  request=$(request_state) && node=$(node_state) || return
  if [[ $request ]]; then
    tpus queued-resources delete "$name" --force # its node goes with it
  elif [[ $node ]]; then
    tpus tpu-vm delete "$name"
  fi
}

# Waits out a queue, a repair or a lost connection. Fails if the pod is gone.
ready() {
  local state
  while true; do
    state=$(pod_state) || state=unreachable
    [[ $state != READY ]] || return 0
    say "$name is ${state:-gone}"
    ! gone "$state" || return 1
    pause
  done
}

provision() {
  local state
  until state=$(pod_state); do pause; done
  if [[ $dry_run ]] || gone "$state"; then
    idle=yes
    [[ $dry_run ]] || delete_pod || return
    create_pod || return
  fi
  ready && rented=yes
}

# SSH fails now and then, which says nothing about the trainers. So a pod that may be training is waited for.
patiently() {
  until "$@"; do
    [[ ! $idle ]] || return 1
    say "cannot reach every host of $name, which may be training. It costs money until it answers or you run down"
    pause
    ready || return 1
  done
}

# Sets $states. One host whose trainer has ended is answer enough, since the others cannot go on without it.
look() {
  local answered=yes
  states=$(dry_answer=$1 host all status 2>/dev/null) || answered=''
  if grep -Eq '^(idle|exited)' <<<"$states"; then idle=yes; elif [[ $answered ]]; then idle=''; else return 1; fi
}

# Each version of the code has its own folder, so that shipping one leaves a running trainer alone.
ship() {
  local folder
  folder=vmmoe-$(digest <"$scratch/vmmoe.tar")
  tpus tpu-vm scp "$scratch/vmmoe.tar" "$name:" --worker=all &&
    remote all "mkdir -p $folder && tar --skip-old-files -xf vmmoe.tar -C $folder && ln -sfn $folder vmmoe" && return
  look '' # to learn whether the pod is worth waiting for
  return 1
}

# JAX's processes can only start together, so if one is missing, all are stopped and started.
start() {
  local arguments=(--extra tpu --cache-gb "$cache_gb" --distributed "${training[@]}")
  patiently look idle || return
  if [[ ! $idle ]]; then
    say "already training. New code and settings apply from the next restart"
    return
  fi
  # Installing apart keeps a slow host from missing the others' deadline to connect.
  host all stop --forget && host all install "${arguments[@]}" >/dev/null || return
  idle=''
  host all start "${arguments[@]}" || true # only the answer may be lost. A host that did not start says "idle"
}

# Gives 0 if the run finished, 2 if a retry is useless, 143 if the trainers were told to stop, and otherwise 1.
attempt() {
  provision && patiently ship && start || return 1
  while ready && patiently look 'exited 0'; do
    if grep -Eq '^(idle|exited [1-9])' <<<"$states"; then
      host all stop
      host all logs --tail 20 >&2
      # One host's mistake is a dead peer to the others.
      ! grep -qx 'exited 2' <<<"$states"$'\n'"$(host all status)" || return 2
      if grep -Eqvx 'running|exited 143' <<<"$states"; then return 1; else return 143; fi
    fi
    grep -qx running <<<"$states" || return 0
    pause
  done
  return 1
}

saved_step() { run gcloud storage ls "$out/checkpoints/" 2>/dev/null | newest_step; }

# A pod that was taken away, or cannot be had again yet.
preempted() {
  local state
  [[ $1 == 143 ]] || { [[ $1 == 1 && $rented ]] && state=$(pod_state) && gone "$state"; }
}

# `down` marks the holder, deletes the pod and removes the holder. So with the pod there, no answer is a failed request.
still_ours() {
  local held state
  if held=$(holder ''); then [[ $held == "$1" ]]; else ! state=$(pod_state) || ! gone "$state"; fi
}

up() {
  local what="$target${spot:+ spot}${queued:+ queued}" status step reached=0 retried=0 lost=0
  need_numbers preemptions
  check_before_renting
  pod_state >/dev/null || die "cannot list the TPUs of $project in $zone"
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  COPYFILE_DISABLE=1 tar -cf "$scratch/vmmoe.tar" -C "$checkout" --exclude=__pycache__ \
    pyproject.toml requirements.txt README.md configs data_prep vmmoe_jax launch
  claim "$where" "$what"
  share_config
  trap 'say "no longer watching. $name costs money until you run up or down"; exit 130' INT TERM HUP
  while true; do
    attempt && status=0 || status=$?
    if ((status && status != 2)); then
      step=$(saved_step) || step=0
      ((step <= reached)) || reached=$step retried=0 lost=0
    fi
    if preempted "$status"; then
      say "preempted, or no capacity. That counts against --preemptions"
      status=1
      retries=$preemptions should_retry "$status" $((lost++)) || break
    else
      should_retry "$status" $((retried++)) || break
    fi
    pause
    still_ours "$where: $what" || { say "the run was taken down, or its bucket is out of reach" && exit 1; }
  done
  if [[ $keep ]]; then say "$name costs money until you run down"; else down; fi
  exit "$status"
}

stop_and_delete() {
  if [[ $(pod_state) == READY ]]; then
    host all stop || say "not every host could be asked to save"
  fi
  delete_pod || { say "could not delete $name, which may still cost money" && exit 1; }
}

down() {
  release "$where" stop_and_delete
  [[ $dry_run ]] || say "there is no $name in $zone now"
}

status() {
  local state
  state=$(pod_state)
  echo "$name: ${state:-no pod}"
  [[ $state != READY ]] || host all status | sort | uniq -c
}

# On a TPU, JAX numbers its processes by the topology. Until one says that it is process 0, worker 0 is shown.
logs() {
  local shown=''
  [[ $worker ]] || shown=$(host all logs --tail "$tail" --leader) || true
  if [[ $shown ]]; then printf '%s\n' "$shown"; else host "${worker:-0}" logs --tail "$tail"; fi
}

parse "up status logs down" "data out init project zone target retries preemptions cache-gb worker tail --" \
  "spot queued keep skip-plan" "$@"
need project zone
need_buckets out
name_run
where="tpu.sh --project $project --zone $zone"
"$action"
