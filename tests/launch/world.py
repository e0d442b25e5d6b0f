"""A checkout, a home folder and a PATH on which no real cloud tool can be found."""

import json
import os
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
STUBBED = "gcloud kubectl sbatch squeue scancel scontrol srun gcsfuse uv vmmoe"
REAL = "awk bash cat cksum cut dirname flock grep ln mkdir mktemp paste realpath rm sed setsid sort tail tar touch tr"
AWKWARD = [
    "a=two  spaces",
    "b='single' \"double\"",
    "c=$(touch hacked) `touch hacked` $HOME $$ $(HOME)",
    r"d=\n;*&é, #~",
]
# The commonest calls are answered by the shell, which starts much faster than Python.
SHORTCUTS = {
    "gcsfuse": '[ "$*" != --help ] || { echo --metadata-cache-negative-ttl-secs; exit; }',
    "gcloud": """case "$#: $*" in "8: compute tpus "*" list --format="*" --project="*" --zone="*" --quiet")
    echo '["gcloud", "list"]' >>"$WORLD/calls"
    [ ! -e "$WORLD/fail-list" ] || exit 1
    for file in "$WORLD/zones/${7#*=}"/*/"$3"; do
        [ -e "$file" ] || continue
        pod=${file%/*}; read -r state <"$file"; printf '%s\\t%s\\n' "${pod##*/}" "$state"
        case $state in
            WAITING_FOR_RESOURCES) printf PROVISIONING >"$file" ;;
            PROVISIONING) printf READY >"$pod/tpu-vm"; printf ACTIVE >"$file" ;;
        esac
    done
    exit 0
esac""",
}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class World:
    def __init__(self, path):
        self.path, self.checkout, self.home = path, path / "my checkout", path / "home"
        for folder in ("bin", "home", "jobsets", "buckets/flat", "buckets/runs", "buckets/corpus/data/shards"):
            (path / folder).mkdir(parents=True)
        (path / "buckets/corpus/data/shards/vectors").write_text("vectors")
        (path / "queue").touch()
        self._write_checkout()
        self._write_programs()
        self.env = {"PATH": str(path / "bin"), "HOME": str(self.home), "WORLD": str(path), "TMPDIR": str(path)}
        self.outcomes([0, 0])
        self.spawned = []

    def _write_checkout(self):
        settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
        packages = [name.rstrip("*") for name in settings["tool"]["setuptools"]["packages"]["find"]["include"]]
        needed = ["pyproject.toml", "requirements.txt", settings["project"]["readme"], *packages]
        shutil.copytree(ROOT / "launch", self.checkout / "launch")
        for name in [*needed, ".env"]:
            (self.checkout / name).touch()
        (self.path / "needed").write_text(json.dumps(needed))

    def _write_programs(self):
        for name in [*REAL.split(), "true", "uniq"]:
            (self.path / "bin" / name).symlink_to(shutil.which(name))
        stub = f"#!{sys.executable} -IS\nimport sys; sys.path.append({str(Path(__file__).parent)!r})\n"
        programs = dict.fromkeys(STUBBED.split(), stub + "import stubs; stubs.main()")
        brief = {"sleep": f"exec {shutil.which('sleep')} 0.05", "mountpoint": 'test -L "$2"', "fusermount": "exit 1"}
        (self.path / "bin/python").mkdir()
        for name, shortcut in SHORTCUTS.items():
            programs[f"python/{name}"] = programs[name]
            brief[name] = f'{shortcut}\nexec "$WORLD/bin/python/{name}" "$@"'
        programs |= {name: f"#!/bin/sh\n{line}" for name, line in brief.items()}
        for name, text in programs.items():
            (self.path / "bin" / name).write_text(text + "\n")
            (self.path / "bin" / name).chmod(0o755)

    def outcomes(self, *starts):
        """What each rank of the trainer does at each start. The last entry repeats."""
        (self.path / "outcomes").write_text(json.dumps(starts))

    def fail(self, **plans):
        for what, plan in plans.items():
            (self.path / f"fail-{what}").write_text(plan)

    def spawn(self, script, *words, **env):
        command = [self.checkout / "launch" / script, *words]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.spawned.append(subprocess.Popen(command, cwd=self.path, env=self.env | env, text=True, **pipes))
        return self.spawned[-1]

    def launch(self, script, *words, status=0, **env):
        process = self.spawn(script, *words, **env)
        output = process.communicate(timeout=120)[0]
        assert process.returncode == status and "Traceback" not in output, output
        return output

    def lines(self, name):
        path = self.path / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def calls(self, *words):
        return [call for call in self.lines("calls") if set(words) <= set(call)]

    def starts(self, rank=0):
        return [start["arguments"] for start in self.lines(f"starts-{rank}")]

    def pods(self):
        return sorted(self.path.glob("zones/*/*"))

    def close(self):
        (self.path / "over").touch()
        for process in self.spawned:
            if process.poll() is None:
                process.kill()
                process.wait()
            process.stdout.close()
        assert not any("hacked" in files for _, _, files in os.walk(self.path))
