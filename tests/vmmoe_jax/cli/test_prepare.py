import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from data_prep.dataset import Dataset
from tests.synthetic import HashEncoder
from vmmoe_jax.cli import main


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """A folder with two corpora, and an encoder whose name is its width."""
    encoders = SimpleNamespace(
        DEFAULT_ENCODER="16",
        load_encoder=lambda name, max_tokens, prefix: HashEncoder(int(name), max_tokens or 32),
        encoder_for=lambda space, location=None: HashEncoder(space.width, space.max_tokens),
        locate=lambda space: space.encoder,
    )
    monkeypatch.setitem(sys.modules, "data_prep.encoder", encoders)
    monkeypatch.setattr(sys.modules["data_prep"], "encoder", encoders, raising=False)
    monkeypatch.chdir(tmp_path)
    for name in ("cats", "dogs"):
        rows = [{"text": f"Story {n} is about {name}. They sleep all day. Then they eat."} for n in (*range(40), 0)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_json_reports_what_was_stored_and_left_out(capsys):
    assert main(["prepare", "cats.jsonl", "pets=dogs.jsonl", "--out", "data", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["documents"], summary["concepts"], list(summary["domains"])) == (80, 240, ["cats", "pets"])
    assert summary["left_out"] == {"duplicate document": 2}


def test_an_added_source_joins_the_space_of_the_data_set(capsys):
    assert main(["prepare", "cats.jsonl", "--out", "data", "--encoder", "8", "--max-tokens", "20"]) == 0
    assert main(["prepare", "dogs.jsonl", "--out", "data"]) == 0
    assert "240 concepts in 80 documents\nspace: hash, 8 wide, at most 20 tokens" in capsys.readouterr().out
    assert main(["prepare", "dogs.jsonl", "--out", "data", "--encoder", "16"]) == 2
    assert "different spaces" in capsys.readouterr().err


def test_parts_say_what_to_do_next(capsys):
    command = ["prepare", "cats.jsonl", "dogs.jsonl", "--out", "data"]
    for part, advice in (("1/2", "1 to go"), ("0/2", "All parts are done")):
        assert main([*command, "--part", part]) == 0
        assert advice in capsys.readouterr().out
    assert main(command) == 0
    assert Dataset("data").concepts == 240


def test_a_data_set_inside_its_source_folder_is_not_read_as_text(capsys):
    for _ in range(2):
        assert main(["prepare", "all=.", "--out", "data"]) == 0
    assert "up to date" in capsys.readouterr().err


def test_a_missing_source_is_one_message_and_creates_nothing(capsys, tmp_path):
    assert main(["prepare", "birds.jsonl", "--out", "data"]) == 2
    assert "birds.jsonl" in capsys.readouterr().err
    assert not (tmp_path / "data").exists()


def test_without_out_the_preview_is_suggested(vmmoe):
    assert "--preview" in vmmoe("prepare", "cats.jsonl", fails=True)


def test_vectors_must_have_their_space_named_and_their_documents_listed(vmmoe, tmp_path, capsys):
    np.save("mine.npy", HashEncoder().encode([str(n) for n in range(40)]))
    command = ["prepare", "pets=vectors:mine.npy", "cats.jsonl", "--out", "data"]
    assert "needs mine.jsonl beside it" in vmmoe(*command, fails=True)
    (tmp_path / "mine.jsonl").write_text('{"length": 4}\n' * 10)
    assert "--encoder or --like" in vmmoe(*command, fails=True)
    assert main([*command, "--encoder", "16"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["pets", "10", "40", "40"] in rows and ["cats", "40", "120", "-"] in rows
