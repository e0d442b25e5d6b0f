#!/usr/bin/env bash
# Trains on a TPU slice of a GKE cluster, as a JobSet. The cluster restarts it after a preemption or a crash.
#
#   gke.sh up CONFIG --data gs://B/DATA --out gs://B/RUN [--init gs://B/BUNDLE] [key=value ...]
#             --context C --image IMAGE --target v6e-64 [--spot] [--retries 10]
#             [--namespace default] [--service-account default] [--cache-gb 50] [--skip-plan]
#   gke.sh status|logs|down --out gs://B/RUN --context C [--namespace default] [--worker N] [--tail 50]
#
# IMAGE is built from launch/Dockerfile. --dry-run prints the commands and the manifest instead.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/buckets.sh"

context='' image='' spot='' namespace=default service_account=default worker=''
preemption_of_job='' preemption_of_pod=''
declare -A topologies=([4]=2x2 [16]=4x4 [32]=4x8 [64]=8x8 [128]=8x16 [256]=16x16) # all have 4 chips a host

kube() { run kubectl --context="$context" --namespace="$namespace" "$@"; }

# Words as YAML strings, with commas between them.
strings() { printf '%s\n' "$@" | sed "s/'/''/g; s/.*/'&'/" | paste -sd, -; }

# A preempted host has the condition DisruptionTarget, and its peers save and exit with 143. Either may be seen first.
allow_preemptions() {
  local fields
  fields=$(dry_answer=onJobFailureMessagePatterns kube explain jobset.spec.failurePolicy.rules) || fields=''
  if [[ $fields != *onJobFailureMessagePatterns* ]]; then
    say "preemptions will use up --retries: telling them from crashes needs JobSet 0.10.1 or newer"
    return
  fi
  preemption_of_job="
    - name: preemption
      action: RestartJobSetAndIgnoreMaxRestarts
      onJobFailureReasons: [PodFailurePolicy]
      onJobFailureMessagePatterns: ['has condition DisruptionTarget', 'exit code 143 ']"
  preemption_of_pod="
        - {action: FailJob, onPodConditions: [{type: DisruptionTarget, status: 'True'}]}
        - {action: FailJob, onExitCodes: {containerName: vmmoe, operator: In, values: [143]}}"
}

manifest() {
  local chips=${target#*-} accelerator=tpu-v6e-slice mount volumes='' volume_mounts='' count=0
  local arguments=(run --extra tpu --distributed "${training[@]}")
  [[ $target != v5e-* ]] || accelerator=tpu-v5-lite-podslice
  for mount in $(mounts); do
    volume_mounts+="
            - {name: bucket-$((++count)), mountPath: /root/gcs/$mount}"
    volumes+="
          - name: bucket-$count
            csi:
              driver: gcsfuse.csi.storage.gke.io
              volumeAttributes:
                bucketName: '${mount#*/}'
                mountOptions: implicit-dirs,$(mount_settings "$mount" | tr ' ' ,)"
  done
  cat <<YAML
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: $name
  annotations: {alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool}
spec:
  failurePolicy:
    maxRestarts: $retries
    restartStrategy: BlockingRecreate  # the old trainers are gone before new ones start
    rules:$preemption_of_job
    - {name: mistake, action: FailJobSet, onJobFailureReasons: [PodFailurePolicy]}
  replicatedJobs:
  - name: hosts
    template:
     spec:
      completionMode: Indexed
      completions: $((chips / 4))
      parallelism: $((chips / 4))
      backoffLimit: 0  # one lost host restarts them all
      podFailurePolicy:
        rules:$preemption_of_pod
        - {action: FailJob, onExitCodes: {containerName: vmmoe, operator: In, values: [2]}}
      template:
        metadata:
          annotations:  # "0" lifts the limits of the sidecar that mounts the buckets
            gke-gcsfuse/volumes: "true"
            gke-gcsfuse/cpu-limit: "0"
            gke-gcsfuse/memory-limit: "0"
            gke-gcsfuse/ephemeral-storage-limit: "0"
        spec:
          restartPolicy: Never
          serviceAccountName: $(strings "$service_account")
          terminationGracePeriodSeconds: $grace
          nodeSelector:
            cloud.google.com/gke-tpu-accelerator: $accelerator
            cloud.google.com/gke-tpu-topology: ${topologies[$chips]}${spot:+
            cloud.google.com/gke-spot: 'true'}
          containers:
          - name: vmmoe
            image: $(strings "$image")
            imagePullPolicy: Always
            command: [/vmmoe/launch/host.sh]
            # Kubernetes expands variables here, and halves doubled dollar signs.
            args: [$(strings "${arguments[@]//\$/\$\$}")]
            resources: {limits: {google.com/tpu: 4}}
            volumeMounts:$volume_mounts
          volumes:$volumes
YAML
}

# Returns only when the pods are gone. They get SIGTERM, and save first.
delete_jobset() { kube delete jobset "$name" --ignore-not-found --cascade=foreground --wait; }

up() {
  local found
  need image target
  [[ " ${!topologies[*]} " == *" ${target#*-} "* ]] || die "--target must have 4, 16, 32, 64, 128 or 256 chips"
  check_before_renting
  found=$(kube get jobset "$name" --ignore-not-found --output='jsonpath={.metadata.name}:{.status.terminalState}')
  claim "$where" "$target${spot:+ spot}"
  if [[ $found == "$name:" ]]; then
    say "already training. To change its image or settings, take it down first"
    return
  fi
  [[ ! $found ]] || delete_jobset # an ended JobSet cannot be restarted
  share_config
  allow_preemptions
  kube create --filename=- <<<"$(manifest)"
  [[ ! $dry_run ]] || manifest
}

down() { release "$where" delete_jobset; }

status() {
  kube get jobset "$name"
  kube get pods --selector="$pods"
}

# On a TPU, JAX numbers its processes by the topology. Until one says that it is process 0, worker 0 is shown.
logs() {
  local leader=''
  [[ $worker ]] || leader=$(kube logs --selector="$pods" --container=vmmoe --prefix --tail=1000 |
    sed -nE "s#^\[(pod/[^/]+)/vmmoe\] $leader_says.*#\1#p" | tail -n 1) || true
  kube logs "${leader:---selector=$pods,batch.kubernetes.io/job-completion-index=${worker:-0}}" \
    --container=vmmoe --tail="$tail"
}

parse "up status logs down" \
  "data out init context namespace image service-account target retries cache-gb worker tail" "spot skip-plan" "$@"
need context
need_numbers ${worker:+worker} tail
need_buckets out
name_run
where="gke.sh --context $context --namespace $namespace"
pods=jobset.sigs.k8s.io/jobset-name=$name
"$action"
