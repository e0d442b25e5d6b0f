import json
import re

import pytest
import yaml

from tests.launch.world import AWKWARD

WHERE = ["--out", "gs://runs/it's $(HOME)", "--context", "c"]
JOB = ["preset", "--data", "gs://corpus/data", "--image", "host/image:1", "--target", "v6e-64", *WHERE]


def jobset(world):
    [path] = (world.path / "jobsets").iterdir()
    spec = yaml.safe_load(path.read_text())["spec"]
    job = spec["replicatedJobs"][0]["template"]["spec"]
    return spec, job, job["template"]["spec"]


def test_the_container_trains_on_the_arguments_as_typed(world):
    world.launch("gke.sh", "up", *JOB, *AWKWARD)
    _, _, pod = jobset(world)
    [container] = pod["containers"]
    buckets = {volume["name"]: volume["csi"]["volumeAttributes"]["bucketName"] for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        folder = world.home / mount["mountPath"].removeprefix("/root/")
        folder.parent.mkdir(parents=True)
        folder.symlink_to(world.path / "buckets" / buckets[mount["name"]])
    # What Kubernetes does to a container's arguments.
    words = [re.sub(r"\$(\$|\(HOME\))", lambda m: "$" if m[1] == "$" else "/root", word) for word in container["args"]]
    world.launch(container["command"][0].removeprefix("/vmmoe/launch/"), *words)

    data, out = f"{world.home}/gcs/cached/corpus/data", f"{world.home}/gcs/live/runs/it's $(HOME)"
    assert world.starts() == [["train", "preset", *AWKWARD, "--data", data, "--out", out, "--distributed"]]
    assert world.lines("starts-0")[0]["exists"][data] and world.calls("gcsfuse") == []


def response(world, code, condition=None):
    """What Kubernetes and JobSet do when a pod ends so. In each, the first rule that matches decides."""
    spec, job, _ = jobset(world)
    reason, message = "BackoffLimitExceeded", ""
    for rule in reversed(job["podFailurePolicy"]["rules"]):
        assert rule["action"] == "FailJob"
        if code in rule.get("onExitCodes", {}).get("values", []):
            reason, message = "PodFailurePolicy", f"Container vmmoe failed with exit code {code} matching FailJob rule"
        elif {"type": condition, "status": "True"} in rule.get("onPodConditions", []):
            reason, message = "PodFailurePolicy", f"Pod a/b has condition {condition} matching FailJob rule"
    for rule in spec["failurePolicy"]["rules"]:
        patterns = rule.get("onJobFailureMessagePatterns", [""])
        if reason in rule["onJobFailureReasons"] and any(re.search(pattern, message) for pattern in patterns):
            return rule["action"]
    return "RestartJobSet"


@pytest.mark.parametrize("old", [False, True], ids=["JobSet 0.10", "an older JobSet"])
def test_the_whole_slice_restarts_up_to_the_limit_but_not_after_a_mistake(world, old):
    if old:
        (world.path / "old-jobset").touch()
    assert ("preemptions will use up" in world.launch("gke.sh", "up", *JOB, "--spot", "--retries", "3")) == old
    spec, job, pod = jobset(world)
    assert job["parallelism"] == job["completions"] == 16 and job["backoffLimit"] == 0
    assert sorted(pod["nodeSelector"].values()) == ["8x8", "tpu-v6e-slice", "true"]
    assert spec["failurePolicy"]["maxRestarts"] == 3
    assert [response(world, code) for code in (2, 75, 134)] == ["FailJobSet", "RestartJobSet", "RestartJobSet"]
    preempted = "RestartJobSet" if old else "RestartJobSetAndIgnoreMaxRestarts"
    assert response(world, 143) == response(world, 137, "DisruptionTarget") == preempted


@pytest.mark.parametrize(
    ("line", "words", "shown"),
    [
        ("This is process 0 of 2", [], "This is process 0 of 2"),
        ("step 10/40  loss 1.000", [], "step 10/40  loss 1.000"),
        ("This is process 0 of 2", ["--worker", "0"], "This is process 1 of 2"),
        ("starting", [], "This is process 1 of 2"),
    ],
)
def test_logs_are_those_of_process_0_on_whichever_worker(world, line, words, shown):
    (world.path / "logs").write_text(json.dumps({"host-0": "This is process 1 of 2", "host-1": line}))
    assert world.launch("gke.sh", "logs", *WHERE, *words).strip() == shown


def test_only_data_that_fits_is_cached_and_the_run_never_is(world):
    def options():
        world.launch("gke.sh", "up", *JOB, "--cache-gb", "1")
        data, run = (volume["csi"]["volumeAttributes"]["mountOptions"] for volume in jobset(world)[2]["volumes"])
        world.launch("gke.sh", "down", *WHERE)
        assert run == "implicit-dirs,metadata-cache:ttl-secs:0,metadata-cache:negative-ttl-secs:0"
        return data

    assert "file-cache:max-size-mb:1024" in options()
    with (world.path / "buckets/corpus/data/shards/sparse").open("w") as file:
        file.truncate(2**30)
    assert "file-cache" not in options()


def test_up_leaves_a_live_job_alone_and_replaces_an_ended_one(world):
    world.launch("gke.sh", "up", *JOB)
    assert "already training" in world.launch("gke.sh", "up", *JOB)
    assert len(world.calls("create")) == 1 and world.calls("delete") == []
    (world.path / "ended").touch()
    world.launch("gke.sh", "up", *JOB, "model.layers=999", "--skip-plan")
    assert "model.layers=999" in jobset(world)[2]["containers"][0]["args"]


def test_status_logs_and_down_reach_only_their_own_run(world):
    world.launch("gke.sh", "up", *JOB)
    [ours] = (world.path / "jobsets").iterdir()
    world.launch("gke.sh", "up", *JOB, "--out", "gs://runs/other")
    for action in ("status", "logs", "down"):
        before = len(world.calls("kubectl"))
        world.launch("gke.sh", action, *WHERE)
        calls = world.calls("kubectl")[before:]
        assert calls and all(ours.name in " ".join(call) for call in calls)
    assert not ours.exists() and len(list(ours.parent.iterdir())) == 1
