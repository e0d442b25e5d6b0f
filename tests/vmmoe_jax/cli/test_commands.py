import json
import logging
import random
import shutil
import subprocess
import sys

import pytest

import vmmoe_jax
from data_prep.errors import UserError
from tests.stand_ins import WORDS, build_gtr
from vmmoe_jax.cli import COMMANDS, demo, main


def test_help_imports_no_heavy_library():
    program = """import sys, contextlib; from vmmoe_jax.cli import main
with contextlib.suppress(SystemExit): main(["--help"])
assert not {"jax", "torch", "numpy"} & sys.modules.keys()"""
    shown = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert all(command in shown for command in COMMANDS)


def test_text_goes_in_and_a_bundle_that_continues_text_comes_out(vmmoe, tmp_path, capsys):
    rng, words = random.Random(0), WORDS.split()[:50]
    texts = [" ".join(f"The {' '.join(rng.sample(words, 4))} day." for _ in range(6)) for _ in range(80)]
    (tmp_path / "tales.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    data, run, bundle = (tmp_path / name for name in ("data", "run", "bundle"))
    prepared = vmmoe(
        "prepare", tmp_path / "tales.jsonl", "--out", data, "--encoder", build_gtr(tmp_path / "gtr", width=16)
    )
    assert (prepared["documents"], prepared["concepts"]) == (80, 480)
    vmmoe("train", "tiny", "--data", data, "--out", run)
    vmmoe("export", run, "--out", bundle, "--bank", 100)
    scores = vmmoe("evaluate", run, bundle, "--data", data, "--rollouts", 0)["models"]
    assert len(scores) == 2 and scores["run"] == scores["bundle"]
    for kind, path in (("data", data), ("run", run), ("bundle", bundle)):
        assert vmmoe("inspect", path)["kind"] == kind
        assert main(["inspect", str(path)]) == 0 and capsys.readouterr().out.strip()
    assert vmmoe("prepare", tmp_path / "tales.jsonl", "--out", tmp_path / "again", "--like", bundle) == prepared

    shutil.rmtree(data), shutil.rmtree(run)
    generated = vmmoe("generate", bundle, "The cat went. A dog saw it.", "--steps", 3, "--ending", "The day went.")
    assert generated["opening"] == ["The cat went.", "A dog saw it."] and generated["retrieved"]
    assert generated["ending"] == ["The day went."]
    assert len(set(generated["sentences"])) == 3 and all(s in " ".join(texts) for s in generated["sentences"])
    assert "empty" in vmmoe("generate", bundle, " ", fails=True)
    with pytest.raises(UserError, match="budget"):
        vmmoe_jax.load(bundle).encode(["the cat " * 40])


@pytest.mark.slow
def test_the_demo_ends_with_the_table_continuations_and_next_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "ENCODER", str(build_gtr(tmp_path / "gtr", width=16)))
    monkeypatch.setattr(demo, "CONCEPTS", 3000)
    monkeypatch.setattr(demo, "PRESET", "tiny")
    assert main(["demo", str(tmp_path / "demo")]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("ridge", "prose", "code", "retrieved", "vmmoe generate"))
    assert "report.html" in shown.splitlines()[-1] and "<svg" in (tmp_path / "demo" / "report.html").read_text()


@pytest.mark.parametrize("command", ["inspect {}", "export {} --out {}/b", "generate {} text", "evaluate {} --data {}"])
def test_a_missing_path_is_named(vmmoe, tmp_path, command):
    assert "absent" in vmmoe(*command.replace("{}", str(tmp_path / "absent")).split(), fails=True)


def test_a_files_name_cannot_steer_the_terminal(tmp_path, capsys):
    name = tmp_path / "\x1b[2Jgone\x07"
    assert main(["inspect", str(name)]) == 2
    logging.getLogger("data_prep").warning("%s", name)
    with pytest.raises(SystemExit):
        main(["inspect", "one", str(name)])
    shown = capsys.readouterr().err
    assert shown.count(r"\x1b[2Jgone\x07") == 3 and "\x1b" not in shown


def test_a_reader_that_leaves_early_causes_no_traceback(walks):
    command = [sys.executable, "-m", "vmmoe_jax", "inspect", walks.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
