from tests.launch.world import AWKWARD, eventually
from vmmoe_jax.cli import command_parser

WHERE = ["--out", "gs://runs/it's $(my) run", "--project", "p", "--zone", "z"]
JOB = ["--data", "gs://corpus/data", "--target", "v5e-16", *WHERE]


def test_every_host_trains_on_the_arguments_as_typed_and_the_pod_is_deleted(world):
    (world.path / "my config.yaml").write_text("train: {steps: 1}")
    world.launch("tpu.sh", "up", "my config.yaml", *AWKWARD, *JOB, "--init", "gs://corpus/data", "--", "--network=n")
    for rank in (0, 1):
        [start] = world.lines(f"starts-{rank}")
        args = command_parser("train").parse_intermixed_args(start["arguments"][1:])
        assert args.overrides == AWKWARD and args.distributed
        assert str(args.out).endswith(f"/{rank}/gcs/live/runs/it's $(my) run")
        assert all(start["exists"][str(path)] for path in (args.config, args.data, args.init))
    assert world.calls("create", "--accelerator-type=v5litepod-16", "--version=v2-alpha-tpuv5-lite", "--network=n")
    assert (
        len(world.calls("gcsfuse", "runs", "--metadata-cache-ttl-secs=0", "--metadata-cache-negative-ttl-secs=0")) == 2
    )
    assert world.pods() == [] and not list(world.path.glob("buckets/runs/*/holder"))
    assert not list(world.path.glob("deleted-*/*/vmmoe-*/.env"))


def test_a_preempted_pod_queues_again_without_using_a_retry(world):
    world.outcomes(["preempted", "trains"], [0, 0])
    world.launch("tpu.sh", "up", "preset", *JOB, "--spot", "--queued", "--retries", "0")
    assert len(world.calls("queued-resources", "create", "--spot")) == 2
    assert len(world.starts(1)) == 2 and world.pods() == []


def test_preemptions_and_lack_of_capacity_end_at_their_own_limit_and_leave_no_pod(world):
    world.outcomes(["preempted", "trains"])
    world.fail(create=".xxx")
    limits = "--retries", "0", "--preemptions", "2"
    assert "giving up after 2" in world.launch("tpu.sh", "up", "preset", *JOB, "--spot", *limits, status=1)
    assert len(world.calls("tpu-vm", "create", "--spot")) == 3 and world.pods() == []


def test_a_failure_on_one_host_restarts_all_on_the_same_pod_while_the_run_makes_progress(world):
    world.outcomes(["trains", [9, 134]], [1, [10, 75]], [75, 1])
    world.fail(cat="x")  # the holder, in a bucket that is failing
    assert "giving up" in world.launch("tpu.sh", "up", "preset", *JOB, "--retries", "1", status=1)
    assert len(world.calls("create")) == 1 and len(world.calls("uv", "install")) == 2
    assert world.lines("saved") == [0] and len(world.starts(0)) == len(world.starts(1)) == 3 and world.pods() == []


def test_failed_ssh_uses_no_retry_while_the_pod_may_be_training(world):
    world.fail(answer="x", poll=".x.xx")
    assert "finished" in world.launch("tpu.sh", "up", "preset", *JOB, "--retries", "0")
    assert len(world.starts()) == 1


def test_a_new_pod_that_ssh_never_reaches_is_not_kept(world):
    world.fail(scp="")
    assert "giving up" in world.launch("tpu.sh", "up", "preset", *JOB, "--retries", "1", status=1)
    assert len(world.calls("create")) == 1 and world.pods() == []


def test_a_mistake_on_one_host_is_shown_and_not_retried(world):
    world.outcomes([134, 2])
    assert "start 0 of rank 1" in world.launch("tpu.sh", "up", "preset", *JOB, status=2)
    assert len(world.starts()) == 1 and world.pods() == []


def test_a_second_launch_joins_the_first_and_down_ends_it_for_good(world):
    world.outcomes(["trains", "trains"])
    first = world.spawn("tpu.sh", "up", "preset", *JOB)
    eventually(lambda: world.starts(0) and world.starts(1))
    first.terminate()
    assert "costs money" in first.communicate()[0]
    world.fail(scp="x")
    second = world.spawn("tpu.sh", "up", "preset", *JOB, "--retries", "0")
    assert any("already training" in line for line in second.stdout)
    assert "is held by" in world.launch("tpu.sh", "up", "preset", *JOB, "--zone", "other", status=2)
    assert world.launch("tpu.sh", "status", *WHERE).split()[1:] == ["READY", "2", "running"]
    assert "rank 0" in world.launch("tpu.sh", "logs", *WHERE, "--worker", "0")
    shown = world.launch("tpu.sh", "logs", *WHERE)
    assert "rank 1" in shown and "process 0" in shown and "rank 0" not in shown

    [pod] = world.pods()
    neighbour = pod.with_name(pod.name + "-2")
    neighbour.mkdir()
    (neighbour / "tpu-vm").write_text("READY")
    world.launch("tpu.sh", "down", *WHERE)
    assert second.wait(60) == 1
    assert sorted(world.lines("saved")) == [0, 1] and world.pods() == [neighbour]
    assert len(world.calls("create")) == len(world.starts()) == 1
    assert "no pod" in world.launch("tpu.sh", "status", *WHERE)
    world.launch("tpu.sh", "down", *WHERE)


def test_a_failed_teardown_says_so_and_keeps_the_run_held(world):
    world.launch("tpu.sh", "up", "preset", *JOB, "--keep")
    (world.path / "fail-list").touch()
    assert "may still cost money" in world.launch("tpu.sh", "down", *WHERE, status=1)
    assert len(world.pods()) == len(list(world.path.glob("buckets/runs/*/holder"))) == 1
    (world.path / "fail-list").unlink()
    world.launch("tpu.sh", "down", *WHERE)
    assert world.pods() == []
