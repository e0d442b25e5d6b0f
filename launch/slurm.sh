#!/usr/bin/env bash
# Trains or prepares on a Slurm cluster. The checkout, the folders and ~/.vmmoe must be on a shared file system.
#
#   slurm.sh up CONFIG --data DATA --out RUN [--init RUN_OR_BUNDLE] [key=value ...] [--nodes 1] [--gpus 1]
#               [--extra cuda|cuda12]
#   slurm.sh prepare SOURCE... --out DATA --parts N [options of vmmoe prepare] [--gpus 1]
#   slurm.sh status|logs|down --out RUN_OR_DATA [--tail 50]
#
# `up` and `prepare` also take [--retries 10] [-- options for sbatch]. --gpus counts per node.
# --dry-run prints the commands instead.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

nodes=1 gpus=1 parts='' extra=cuda

# get_ready EXTRA: sets $vmmoe, or ends the script if the job is there already.
get_ready() {
  local found
  need_numbers nodes gpus retries
  found=$(run squeue --me --name="$name" --noheader --format=%i)
  [[ ! $found ]] || { say "already submitted. To change its settings, take it down first" && exit 0; }
  vmmoe=$(dry_answer=vmmoe run "$launch/host.sh" install --extra "$1")
  run mkdir -p "$home/$name"
}

# submit PARTS "SBATCH OPTIONS" ARGUMENTS...: prints the job's id. PARTS is 0 for all but an array.
submit() {
  local options id
  read -ra options <<<"$2"
  ((gpus == 0)) || options+=(--gpus-per-node="$gpus")
  id=$(dry_answer=JOB run sbatch --parsable --job-name="$name" --requeue --signal="TERM@$grace" --cpus-per-task=8 \
    --output="$home/$name/%j.log" --open-mode=append "${options[@]}" "${passed[@]}" \
    "$launch/slurm-job.sh" "$launch" "$home/$name" "$out" "$retries" "$1" "$vmmoe" "${@:3}") || exit
  echo "${id%%;*}"
}

up() {
  local id
  read_training
  [[ $gpus != 0 ]] || die "training needs --gpus of 1 or more"
  need_cuda
  get_ready "$extra"
  # A task for each GPU, with all of a node's GPUs visible: JAX picks by SLURM_LOCALID.
  id=$(submit 0 "--nodes=$nodes --ntasks-per-node=$gpus --dependency=singleton" train "${training[@]}" --distributed)
  [[ $dry_run ]] || say "submitted job $id. Its log is in $home/$name"
}

prepare() {
  local id arguments=(prepare "${words[@]}" --out "$out")
  [[ $parts =~ ^[1-9][0-9]*$ && ${#words[@]} != 0 ]] || die "prepare needs a SOURCE, and --parts of 1 or more"
  get_ready prep
  id=$(submit "$parts" "--ntasks=1 --array=0-$((parts - 1))" "${arguments[@]}")
  id=$(submit 0 "--ntasks=1 --dependency=afterok:$id --kill-on-invalid-dep=yes" "${arguments[@]}")
  [[ $dry_run ]] || say "submitted $parts parts, and job $id to finish them. Their logs are in $home/$name"
}

status() { run squeue --me --name="$name"; }
logs() { run tail -n "$tail" "$home/$name"/*.log; }
down() { run scancel --me --name="$name"; }

parse "up prepare status logs down" "data out init extra nodes gpus parts retries tail --" "" "$@"
need_folders
name_run
"$action"
