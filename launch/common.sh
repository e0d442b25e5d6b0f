# What every launcher shares: options, messages, the dry run, a run's name and the rule for retries.
# shellcheck shell=bash disable=SC2034  # the variables are for the scripts that source this file
set -euo pipefail

say() { printf '%s\n' "${0##*/}: $*" >&2; }
die() { say "$@"; exit 2; }
((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404)) || die "bash 4.4 or newer is needed"

launch=$(CDPATH='' cd -P "$(dirname "${BASH_SOURCE[0]}")" && pwd)
checkout=${launch%/*}
home=${VMMOE_HOME:-$HOME/.vmmoe}
grace=300 # seconds for a trainer to save after SIGTERM
action='' data='' out='' init='' dry_run='' dry_answer='' extra='' retries=10 tail=50
leader_says='(This is process 0 of |step [0-9]+/[0-9]+ )' # what only JAX's process 0 logs
words=()   # CONFIG and key=value, or prepare's sources and options
passed=()  # what follows `--`, for the scheduler

usage() { sed -n '/^# shellcheck/q; 2,$s/^# \{0,1\}//p' "$0"; }

# One line that a shell reads back as the same words.
quote() {
  local line
  printf -v line '%q ' "$@"
  printf '%s\n' "${line% }"
}

# Runs a command. A dry run prints it instead, and gives $dry_answer as its output.
run() {
  if [[ $dry_run ]]; then
    quote "$@" >&3
    printf %s "$dry_answer"
  else
    "$@"
  fi
}

# parse "ACTIONS" "OPTIONS" "FLAGS" "$@": --some-name sets $some_name.
parse() {
  local actions=$1 options=" $2 " flags=" $3 dry-run " key
  shift 3
  [[ " $* " != *" --help "* ]] || { usage; exit 0; }
  [[ $* != *[[:cntrl:]]* ]] || die "an argument holds a line break or another control character"
  [[ ${1-} =~ ^(${actions// /|})$ ]] || die "begin with one of: $actions. See --help"
  action=$1
  shift
  while (($#)); do
    key=${1%%=*} key=${key#--}
    if [[ $1 == -- && $options == *" -- "* ]]; then
      passed=("${@:2}")
      break
    elif [[ $1 == --?* && $options == *" $key "* ]]; then
      [[ $1 != *=* ]] || set -- "--$key" "${1#*=}" "${@:2}"
      [[ ${2-} && $2 != --* ]] || die "$1 needs a value"
      printf -v "${key//-/_}" %s "$2"
      shift
    elif [[ $1 == "--$key" && $flags == *" $key "* ]]; then
      printf -v "${key//-/_}" yes
    elif [[ $1 != -* || $action == prepare ]]; then
      words+=("$1")
    else
      die "unknown option $1. See --help"
    fi
    shift
  done
  [[ ! $dry_run ]] || exec 3>&1
}

need() {
  local key
  for key; do [[ ${!key} ]] || die "$action needs --${key//_/-}"; done
}

need_numbers() {
  local key
  for key; do [[ ${!key} =~ ^(0|[1-9][0-9]{0,8})$ ]] || die "--${key//_/-} takes a whole number, not '${!key}'"; done
}

need_folders() {
  [[ $data$out$init != *gs://* ]] || die "give folders, not gs:// locations, which are for tpu.sh and gke.sh"
}

need_cuda() {
  [[ $extra =~ ^cuda(12)?$ ]] || die "--extra is cuda, for CUDA 13, or cuda12, not '$extra'"
}

# Sets $training, the arguments of `vmmoe train`.
read_training() {
  need data out
  ((${#words[@]})) || die "$action needs a CONFIG: a preset or a YAML file"
  training=("${words[@]}" --data "$data" --out "$out" ${init:+--init "$init"})
}

digest() { printf %08x "$(cksum | cut -d' ' -f1)"; }

# Sets $name. Pods and jobs are named after their run, so a second launch finds the first.
name_run() {
  local place slug
  need out
  if [[ $out == gs://* ]]; then
    while [[ $out == */ ]]; do out=${out%/}; done
    place=$out
  else
    place=$(realpath -m -- "$out")
  fi
  slug=$(printf %s "${place##*/}" | LC_ALL=C tr -cd a-z0-9-)
  name=vmmoe-${slug:0:20}-$(digest <<<"$place")
}

# The highest step in a listing of a run's checkpoints, or 0. A rise is progress, which resets the count of retries.
newest_step() { { echo 0 && sed -nE 's|^(.*/)?([0-9]+)/?$|\2|p'; } | sort -n | tail -n 1; }

# should_retry STATUS RETRIES_SO_FAR. Among those retried are 75, a storage failure, and 143, a save after SIGTERM.
should_retry() {
  case $1 in
    0) say "finished" && return 1 ;;
    2) say "vmmoe reported a mistake or a diverged run, which a retry would repeat" && return 1 ;;
  esac
  (($2 < retries)) || { say "giving up after $retries retries. The same command resumes" && return 1; }
  say "interrupted: retry $(($2 + 1)) of $retries"
}

# Runs a command to its end and gives its status. SIGTERM is passed on, so that a trainer can save first.
relay() {
  local child status
  "$@" &
  child=$!
  trap 'kill -TERM "$child" 2>/dev/null || true' TERM
  while true; do
    wait "$child" && status=0 || status=$?
    kill -0 "$child" 2>/dev/null || return "$status"
  done
}
