import os
import signal

from tests.launch.world import AWKWARD, eventually

JOB = ["gpu", *AWKWARD, "--data", "my data", "--out", "my run"]


def status(world):
    return world.launch("local.sh", "status", "--out", world.path / "my run/").strip()


def test_a_run_starts_once_saves_when_stopped_and_resumes(world):
    world.outcomes(["trains"], [0])
    assert status(world) == "idle"
    world.launch("local.sh", "up", *JOB)
    eventually(world.starts)
    assert "already training" in world.launch("local.sh", "up", *JOB)
    assert status(world) == "running"
    assert "start 0" in world.launch("local.sh", "logs", *JOB)

    world.launch("local.sh", "down", "--out", "another run")
    assert status(world) == "running"
    world.launch("local.sh", "down", *JOB)
    assert world.lines("saved") == [0] and status(world) == "exited 143"

    world.launch("local.sh", "up", *JOB)
    eventually(lambda: status(world) == "exited 0")
    assert world.starts() == [["train", *JOB]] * 2
    assert len(world.calls("uv", "install")) == 1


def test_cuda_12_can_be_chosen_and_a_misspelt_extra_cannot(world):
    assert "cuda12" in world.launch("local.sh", "up", *JOB, "--extra", "cuda12", "--dry-run").split("--editable")[1]
    assert "or cuda12" in world.launch("local.sh", "up", *JOB, "--extra", "cuda11", status=2)


def test_a_killed_trainer_does_not_block_the_next(world):
    world.outcomes(["trains"], [0])
    world.launch("local.sh", "up", *JOB)
    eventually(world.starts)
    os.killpg(int(next(world.home.glob(".vmmoe/*/pid")).read_text()), signal.SIGKILL)
    eventually(lambda: status(world) == "idle")
    world.launch("local.sh", "up", *JOB)
    eventually(lambda: status(world) == "exited 0")


def test_a_failed_install_is_repeated_and_new_requirements_get_a_new_environment(world):
    (world.path / "fail-install").touch()
    world.launch("host.sh", "install", "--extra", "cuda", status=2)
    (world.path / "fail-install").unlink()
    first = world.launch("host.sh", "install", "--extra", "cuda")
    (world.checkout / "requirements.txt").write_text("jax==1")
    assert world.launch("host.sh", "install", "--extra", "cuda") != first
    assert len(list(world.home.glob(".vmmoe/env-*/bin/vmmoe"))) == 2
