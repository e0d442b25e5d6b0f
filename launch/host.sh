#!/usr/bin/env bash
# What one host does. Every action can be repeated safely.
#
#   host.sh install --extra EXTRA [TRAINING]           install what is missing, and print the path of `vmmoe`
#   host.sh run     --extra EXTRA TRAINING             install, mount buckets, and train in the foreground
#   host.sh start   --extra EXTRA TRAINING             the same, detached, unless this run is training here already
#   host.sh status  --out RUN                          print "running", "exited STATUS" or "idle"
#   host.sh logs    --out RUN [--tail 50] [--leader]   with --leader, nothing unless JAX's process 0 is here
#   host.sh stop    --out RUN [--forget]               save a checkpoint and stop. With --forget, be "idle" then
#
# TRAINING is CONFIG --data DATA --out RUN [--init RUN_OR_BUNDLE] [key=value ...] [--distributed] [--cache-gb 50].
# EXTRA is tpu, cuda (CUDA 13), cuda12 or prep. --dry-run prints the commands instead.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/buckets.sh"

distributed='' leader='' forget=''

# Sets $vmmoe. Other requirements get another environment, so none changes under a running trainer.
install_vmmoe() {
  local env uv=uv
  need extra
  env=$home/env-$extra-$(cat - "$checkout/pyproject.toml" "$checkout/requirements.txt" <<<"$checkout" | digest)
  vmmoe=$env/bin/vmmoe
  [[ ! -e $env/installed ]] || return 0
  if ! command -v uv; then # uv fetches a Python where the host's own is too old
    uv=$home/uv/bin/uv
    [[ -x $uv ]] || run python3 -m pip install --quiet --upgrade --target "$home/uv" uv
  fi
  run "$uv" venv --quiet --allow-existing --python 3.14 "$env"
  run "$uv" pip install --quiet --python "$env" -c "$checkout/requirements.txt" --editable "${checkout}[$extra]"
  run touch "$env/installed"
} >&2

install_gcsfuse() {
  local key=/usr/share/keyrings/cloud.google.asc packages=https://packages.cloud.google.com/apt
  [[ $(run gcsfuse --help 2>&1) != *negative-ttl-secs* ]] || return 0 # older releases lack this setting
  run sudo curl --fail --silent --show-error --output "$key" "$packages/doc/apt-key.gpg"
  run sudo tee /etc/apt/sources.list.d/gcsfuse.list \
    <<<"deb [signed-by=$key] $packages gcsfuse-$(run lsb_release -cs) main"
  run sudo apt-get update -qq
  # A new VM may still be busy with its own updates.
  run sudo apt-get install -qq -o DPkg::Lock::Timeout=600 gcsfuse
}

mount_buckets() {
  local mount setting flags
  need_numbers cache_gb
  for mount in $(mounts); do
    if [[ ! $dry_run ]] && mountpoint -q "$HOME/gcs/$mount"; then continue; fi # by an earlier start, or by GKE
    install_gcsfuse
    run fusermount -uz "$HOME/gcs/$mount" 2>/dev/null || true # left behind if gcsfuse crashed
    flags=(--implicit-dirs)
    for setting in $(mount_settings "$mount"); do
      setting=${setting/:/-}
      flags+=("--${setting/:/=}")
    done
    [[ ${flags[*]} != *file-cache* ]] || flags+=("--cache-dir=$home/cache")
    run mkdir -p "$HOME/gcs/$mount" "$home/cache"
    run gcsfuse "${flags[@]}" "${mount#*/}" "$HOME/gcs/$mount"
  done
} >&2

# Sets $trainer, the command, with gs:// locations replaced by their mounts.
set_up() {
  read_training
  install_vmmoe
  mount_buckets
  local live=$HOME/gcs/live/ cached=$HOME/gcs/cached/
  words[0]=${words[0]/#gs:\/\//"$live"}
  data=${data/#gs:\/\//"$cached"} out=${out/#gs:\/\//"$live"} init=${init/#gs:\/\//"$live"}
  read_training
  trainer=("$vmmoe" train "${training[@]}" ${distributed:+--distributed})
}

# The trainer inherits the lock, so it is free exactly when the trainer is gone, however that came about.
running() { [[ -e $state/lock ]] && ! flock --shared --nonblock "$state/lock" true; }

start() {
  set_up
  if [[ $dry_run ]]; then run "${trainer[@]}" && return; fi
  mkdir -p "$state"
  exec 9>"$state/lock"
  flock --wait 1 9 || { say "already training, with the settings that it was started with" && return; }
  rm -f "$state/status"
  # shellcheck disable=SC2016  # for the inner shell to expand
  setsid bash -c 'source "$0"; relay "${@:2}" && status=0 || status=$?; echo "$status" >"$1"' \
    "$launch/common.sh" "$state/status" "${trainer[@]}" </dev/null >>"$state/log" 2>&1 &
  echo $! >"$state/pid"
  say "started. The log is $state/log"
}

stop() {
  end_trainer
  [[ ! $forget ]] || run rm -f "$state/status"
}

end_trainer() {
  running || return 0
  run kill -TERM "$(<"$state/pid")" || true
  run flock --wait "$grace" "$state/lock" true && return
  kill -KILL -- "-$(<"$state/pid")" || true
  flock --wait 60 "$state/lock" true
}

status() {
  if running; then
    echo running
  elif [[ -s $state/status ]]; then
    echo "exited $(<"$state/status")"
  else
    echo idle
  fi
}

logs() {
  need_numbers tail
  [[ -e $state/log ]] || return 0
  [[ ! $leader || $(grep -a '^This is process ' "$state/log" | tail -n 1) =~ $leader_says ]] || return 0
  tail -n "$tail" "$state/log" | sed "s/^/${HOSTNAME%%.*}: /"
}

parse "install run start status logs stop" "data out init extra tail cache-gb" "distributed leader forget" "$@"
case $action in
  install) install_vmmoe; mount_buckets; echo "$vmmoe" ;;
  run) set_up; run exec "${trainer[@]}" ;;
  *) name_run; state=$home/$name; "$action" ;;
esac
