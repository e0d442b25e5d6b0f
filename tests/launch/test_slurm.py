import subprocess
from pathlib import Path

import pytest

from tests.launch.world import AWKWARD

TRAINING = ["gpu", *AWKWARD, "--data", "my data", "--out", "my run"]


def execute(world, job, preemptions=0, **env):
    """Runs a submitted job as Slurm would, again whenever it asks to be requeued. Gives its last status."""
    flags = job["flags"]
    ranks = int(flags.get("nodes", 1)) * int(flags.get("ntasks-per-node", 1))
    env = world.env | {"SLURM_JOB_ID": str(job["id"]), "RANKS": str(ranks)} | env
    for restarts in range(preemptions, preemptions + 10):
        requeues = len(world.calls("scontrol"))
        env |= {"SLURM_RESTART_COUNT": str(restarts)} if restarts else {}
        with Path(flags["output"].replace("%j", str(job["id"]))).open("a") as log:
            result = subprocess.run(job["command"], cwd=world.path, env=env, stdout=log, stderr=log, timeout=60)
        if len(world.calls("scontrol")) == requeues:
            return result.returncode
    raise AssertionError("requeued without end")


@pytest.mark.parametrize(
    ("outcomes", "starts", "status"),
    [
        ([["warned", "warned"], [1, 134], [0, 0]], 3, 0),
        ([[[9, 75], 1], [1, 1], [[10, 75], 75], [1, 1]], 5, 1),
        ([[2, 134]], 1, 2),
        ([["cancelled", "cancelled"]], 1, 143),
    ],
    ids=[
        "time limit, then a crash",
        "the limit counts from the last progress",
        "a mistake that crashes a peer",
        "scancel",
    ],
)
def test_a_job_is_requeued_only_when_that_can_help(world, outcomes, starts, status):
    world.outcomes(*outcomes)
    world.launch("slurm.sh", "up", *TRAINING, "--gpus", "2", "--retries", "2")
    [job] = world.lines("queue")
    assert execute(world, job, preemptions=5) == status
    assert world.starts(0) == world.starts(1) == [["train", *TRAINING, "--distributed"]] * starts
    assert len(world.lines("saved")) == 2 * isinstance(outcomes[0][0], str)


def test_a_run_has_one_job_which_status_logs_and_down_find(world):
    world.launch("slurm.sh", "up", *TRAINING, "--nodes", "2", "--extra", "cuda12", "--", "--time=60")
    assert "already submitted" in world.launch("slurm.sh", "up", *TRAINING, "--out", "./my run/")
    world.launch("slurm.sh", "up", *TRAINING, "--out", "other/my run")
    job, other = world.lines("queue")
    assert [call[-1].rpartition("[")[2] for call in world.calls("uv", "install")] == ["cuda12]", "cuda]"]
    assert {"nodes": "2", "gpus-per-node": "1", "time": "60", "dependency": "singleton"}.items() <= job["flags"].items()
    execute(world, job)
    assert world.launch("slurm.sh", "status", *TRAINING).split() == [str(job["id"])]
    assert "start 0 of rank 1" in world.launch("slurm.sh", "logs", *TRAINING)
    world.launch("slurm.sh", "down", *TRAINING)
    assert world.calls("scancel") == [["scancel", "--me", f"--name={job['flags']['job-name']}"]]
    assert other["flags"]["job-name"] != job["flags"]["job-name"]


def test_prepare_runs_every_part_retries_only_the_failed_one_and_then_finishes(world):
    world.outcomes([0], [137], [0])
    command = ["prepare", *AWKWARD, "--encoder", "my encoder", "--out", "my data"]
    world.launch("slurm.sh", *command, "--parts", "2", "--gpus", "0")
    array, last = world.lines("queue")
    assert array["flags"]["array"] == "0-1" and "gpus-per-node" not in array["flags"]
    assert last["flags"]["dependency"] == f"afterok:{array['id']}"
    for part in "01":
        assert execute(world, array, SLURM_ARRAY_JOB_ID=str(array["id"]), SLURM_ARRAY_TASK_ID=part) == 0
    assert execute(world, last) == 0
    assert world.starts() == [*([*command, "--part", part] for part in ("0/2", "1/2", "1/2")), command]
    assert world.calls("scontrol") == [["scontrol", "requeue", f"{array['id']}_1"]]
