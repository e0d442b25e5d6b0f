"""Stand-ins for the programs that the launchers call. They keep a pretend cloud in the folder $WORLD.

Each accepts only flags that the real program documents. Remote commands really run, in a home folder for each host.
They start a thousand times, so slow modules are imported only where they are needed.
"""

import json
import os
import sys
import time
from pathlib import Path

WORLD = Path(os.environ["WORLD"])
HOSTS = 2


def split(arguments, allowed):
    flags = dict(word[2:].partition("=")[::2] for word in arguments if word.startswith("--"))
    assert set(flags) <= set(allowed.split()), flags
    return [word for word in arguments if not word.startswith("--")], flags


def append(path, value):
    with path.open("a") as file:
        file.write(json.dumps(value) + "\n")


def count(path):
    return path.read_text().count("\n") if path.exists() else 0


def fails(what):
    """The file fail-WHAT has a character for each call to come, and those at an x fail. If it is empty, all do."""
    path = WORLD / f"fail-{what}"
    if not path.exists():
        return False
    if plan := path.read_text():
        path.write_text(plan[1:] or ".")
    return not plan.startswith(".")


def in_bucket(location):
    return WORLD / "buckets" / location.removeprefix("gs://")


def gcloud(group, *arguments):
    return storage(*arguments) if group == "storage" else tpus(*arguments[1:])


def storage(verb, *arguments):
    words, flags = split(arguments, "raw format summarize if-generation-match")
    path = in_bucket(words[-1])
    if verb == "cp":
        if "if-generation-match" in flags and path.exists():
            return 1
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(sys.stdin.read())
    elif not path.exists() or fails(verb):
        return 1
    elif verb == "ls":
        print("".join(f"{words[-1]}{entry.name}/\n" for entry in path.iterdir()), end="")
    elif verb == "buckets":
        print("" if path.name == "flat" else "True")
    elif verb == "du":
        print(f"{sum(file.stat().st_size for file in path.iterdir()):<13}{words[-1]}")
    elif verb == "cat":
        print(path.read_text(), end="")
    elif verb == "rm":
        path.unlink()
    return 0


TPU_FLAGS = {
    "tpu-vm create": "accelerator-type spot version network",
    "tpu-vm delete": "",
    "tpu-vm scp": "worker",
    "tpu-vm ssh": "worker command",
    "queued-resources create": "accelerator-type spot runtime-version node-id",
    "queued-resources delete": "force",
}


def tpus(kind, verb, *arguments):
    words, flags = split(arguments, TPU_FLAGS[f"{kind} {verb}"] + " project zone quiet")
    zone = WORLD / "zones" / flags["zone"]
    if fails(verb) or (" status " in flags.get("command", "") and fails("poll")):
        return 1
    pod = zone / words[-1].rstrip(":")
    if verb == "create":
        pod.mkdir(parents=True)
        (pod / kind).write_text("READY" if kind == "tpu-vm" else "WAITING_FOR_RESOURCES")
        for host in range(HOSTS):
            (pod / str(host)).mkdir()
        return 0
    if verb == "delete":
        assert (pod / "queued-resources").exists() == (kind == "queued-resources")
        pod.rename(WORLD / f"deleted-{time.time_ns()}")
        return 0
    if not (pod / "tpu-vm").exists() or (pod / "tpu-vm").read_text() != "READY":
        return 1
    homes = [pod / str(host) for host in (range(HOSTS) if flags["worker"] == "all" else [flags["worker"]])]
    if verb == "scp":
        for home in homes:
            (home / Path(words[0]).name).write_bytes(Path(words[0]).read_bytes())
        return 0
    import subprocess

    shells = [
        subprocess.Popen(
            ["bash", "-c", flags["command"]],
            cwd=home,
            env=os.environ | {"HOME": str(home), "RANK": home.name, "RANKS": str(HOSTS)},
            stdout=subprocess.PIPE,  # as with ssh, a process that keeps this open would hang the command
        )
        for home in homes
    ]
    for shell in shells:
        sys.stdout.buffer.write(shell.communicate()[0])
    return 255 if " start " in flags["command"] and fails("answer") else max(shell.returncode for shell in shells)


def gcsfuse(*arguments):
    (bucket, folder), _ = split(
        arguments,
        "implicit-dirs cache-dir metadata-cache-ttl-secs metadata-cache-negative-ttl-secs "
        "file-cache-max-size-mb file-cache-cache-file-for-range-read",
    )
    Path(folder).rmdir()
    Path(folder).symlink_to(in_bucket(bucket))


def uv(verb, *arguments):
    if (WORLD / "fail-install").exists():
        return 2
    if verb == "venv":
        Path(arguments[-1], "bin").mkdir(parents=True, exist_ok=True)
    else:
        project = Path(arguments[-1].rpartition("[")[0])
        assert all((project / name).exists() for name in json.loads((WORLD / "needed").read_text()))
        Path(arguments[arguments.index("--python") + 1], "bin/vmmoe").symlink_to(WORLD / "bin/vmmoe")
    return 0


def kubectl(*arguments):
    allowed = "context namespace ignore-not-found output cascade wait filename selector container tail prefix"
    (verb, *words), flags = split(arguments, allowed)
    jobsets = WORLD / "jobsets"
    if verb == "create":
        manifest = sys.stdin.read()
        with (jobsets / manifest.split("name: ")[1].split()[0]).open("x") as file:
            file.write(manifest)
    elif verb == "delete":
        (jobsets / words[1]).unlink(missing_ok=True)
    elif verb == "explain":
        print("onJobFailureReasons", "" if (WORLD / "old-jobset").exists() else "onJobFailureMessagePatterns")
    elif verb == "logs":
        for pod, line in json.loads((WORLD / "logs").read_text()).items() if (WORLD / "logs").exists() else ():
            if words == [f"pod/{pod}"] or (not words and flags["selector"].partition("index=")[2] in ("", pod[-1])):
                print(f"[pod/{pod}/vmmoe] " * ("prefix" in flags) + line)
    elif "output" in flags and (jobsets / words[1]).exists():
        print(f"{words[1]}:{'Failed' if (WORLD / 'ended').exists() else ''}", end="")


def sbatch(*arguments):
    start = next(index for index, word in enumerate(arguments) if not word.startswith("--"))
    _, flags = split(
        arguments[:start],
        "parsable job-name requeue signal cpus-per-task output open-mode nodes ntasks ntasks-per-node gpus-per-node "
        "dependency array kill-on-invalid-dep time",
    )
    job = count(WORLD / "queue") + 100
    spooled = WORLD / f"spooled-{job}"
    spooled.write_text(Path(arguments[start]).read_text())
    spooled.chmod(0o755)
    append(WORLD / "queue", {"id": job, "flags": flags, "command": [str(spooled), *arguments[start + 1 :]]})
    print(f"{job};cluster")


def squeue(*arguments):
    _, flags = split(arguments, "me name noheader format")
    for job in map(json.loads, (WORLD / "queue").read_text().splitlines()):
        if job["flags"]["job-name"] == flags["name"]:
            print(job["id"])


def srun(*arguments):
    import subprocess

    start = arguments.index("bash")
    split(arguments[:start], "kill-on-bad-exit wait cpus-per-task")
    tasks = [
        subprocess.Popen(arguments[start:], env=os.environ | {"RANK": str(rank), "BATCH": str(os.getppid())})
        for rank in range(int(os.environ["RANKS"]))
    ]
    return max([task.wait() for task in tasks])


def vmmoe(verb, *arguments):
    """Does what `outcomes` says for this rank and start: exits with a status, or meets a fate."""
    import signal

    if verb == "plan":
        print(json.dumps({"fits": "model.layers=999" not in arguments}, indent=2))
        return 2 if "mesh.expert=7" in arguments else 0
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("RANKS", 1))
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    start = count(WORLD / f"starts-{rank}")
    print(f"start {start} of rank {rank}\nThis is process {ranks - 1 - rank} of {ranks}", flush=True)
    seen = {word: Path(word).exists() for word in arguments}
    append(WORLD / f"starts-{rank}", {"arguments": [verb, *arguments], "exists": seen})
    while any(count(WORLD / f"starts-{other}") <= start for other in range(ranks)) and not (WORLD / "over").exists():
        time.sleep(0.01)
    outcomes = json.loads((WORLD / "outcomes").read_text())
    outcome = outcomes[min(start, len(outcomes) - 1)][rank]
    if isinstance(outcome, list):  # a checkpoint's step, and what follows it
        Path(arguments[arguments.index("--out") + 1], "checkpoints", str(outcome[0])).mkdir(parents=True)
        outcome = outcome[1]
    if isinstance(outcome, int):
        return outcome
    pod = Path.home().parent
    if outcome == "preempted" and (pod / "queued-resources").exists():
        (pod / "queued-resources").write_text("SUSPENDED")
        (pod / "tpu-vm").unlink()
    elif outcome == "preempted":
        (pod / "tpu-vm").write_text("PREEMPTED")
    if outcome == "cancelled":
        os.kill(int(os.environ["BATCH"]), signal.SIGTERM)
    if outcome in ("warned", "cancelled"):
        os.kill(os.getppid(), signal.SIGTERM)  # Slurm signals the task, which is the trainer's parent
    folder = Path.cwd()
    while Path.cwd() == folder and not (WORLD / "over").exists():  # a deleted pod's folder has moved
        if signal.sigtimedwait({signal.SIGTERM}, 0.05):
            time.sleep(0.1)
            append(WORLD / "saved", rank)
            return 143
    return 137


def main():
    program, *arguments = Path(sys.argv[0]).name, *sys.argv[1:]
    append(WORLD / "calls", [program, *arguments])
    sys.exit(globals().get(program, lambda *_: 0)(*arguments))
