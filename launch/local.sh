#!/usr/bin/env bash
# Trains on this machine's GPUs, detached from the terminal.
#
#   local.sh up CONFIG --data DATA --out RUN [--init RUN_OR_BUNDLE] [key=value ...] [--extra cuda|cuda12]
#   local.sh status|logs|down --out RUN [--tail 50]
#
# `up` installs, then starts or resumes. `down` saves a checkpoint and stops. --dry-run prints the commands instead.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

extra=cuda
parse "up status logs down" "data out init extra tail" "" "$@"
need_cuda
need_folders
case $action in
  up) action=start ;;
  down) action=stop ;;
esac
exec "$launch/host.sh" "$action" --extra "$extra" "${@:2}"
