"""TFDS and Hugging Face through the real libraries, on data sets built here."""

import json
import socket
import sys

import pytest

from data_prep.document import Passage
from data_prep.errors import UserError
from data_prep.sources import Source

ROWS = [{"title": f"Isle {n}", "text": f"Café {n} ( ; ) is small.\n\nReferences\n\nA list."} for n in range(70)]
CONTEST = {"description": "Add.", "solutions": {"language": [3, 2], "solution": ["print(3)", "int a;"]}}


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Also fails a test whose library tried, and swallowed the error."""
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network in this test")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


def texts(spec):
    return sorted(document.passages[0].text for document in Source.parse(spec).documents())


def column(name):
    return sorted(row[name] for row in ROWS)


@pytest.fixture
def build(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))

    def build(name, features, rows):
        class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features(tfds.features)))

            def _split_generators(self, dl_manager):
                return {"train": self._generate_examples(rows), "test": self._generate_examples(rows[:1])}

            def _generate_examples(self, rows):
                yield from enumerate(rows)

        Builder.name = name
        Builder(data_dir=tmp_path, file_format="array_record").download_and_prepare()

    return build


def test_tfds_is_read_by_name_or_folder_without_tensorflow(build, tmp_path):
    build("wikipedia", lambda features: {"title": features.Text(), "text": features.Text()}, ROWS)
    assert texts("tfds:wikipedia") == sorted(f"Café {n} is small." for n in range(70))
    assert texts(f"tfds:{tmp_path}/wikipedia,column=title") == column("title")
    assert texts("tfds:wikipedia,split=test,column=title") == ["Isle 0"]
    assert Source.parse("tfds:wikipedia").fingerprint() == Source.parse(f"tfds:{tmp_path}").fingerprint()
    assert Source.parse("tfds:wikipedia").fingerprint() == Source.parse("tfds:wikipedia,split=train").fingerprint()
    assert "tensorflow" not in sys.modules
    for spec, message in [
        ("tfds:wikipedia,split=dev", "has the splits"),
        ("tfds:scientific_papers/arxiv", "tfds build scientific_papers/arxiv.*needs TensorFlow"),
    ]:
        with pytest.raises(UserError, match=message):
            Source.parse(spec)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    return datasets


def test_a_saved_hugging_face_data_set_gives_the_chosen_split_and_column(datasets, tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert texts(f"hf:{tmp_path}") == column("text")
    assert texts(f"hf:{tmp_path},split=test,column=title") == ["Isle 0"]
    assert texts(f"hf:{tmp_path},split=test,schema=wikipedia") == ["Café 0 is small."]
    with pytest.raises(UserError, match=r"train, test: add ,split="):
        texts(f"hf:{tmp_path},split=dev")
    with pytest.raises(UserError, match="saved as one split: leave out ,split=dev"):
        texts(f"hf:{tmp_path}/train,split=dev")
    assert Source.parse(f"hf:{tmp_path},split=train").fingerprint() == Source.parse(f"hf:{tmp_path}").fingerprint()


def test_a_hugging_face_repository_is_streamed_and_its_schema_recognised(datasets, tmp_path):
    folder = tmp_path / "contests"
    datasets.Dataset.from_list([CONTEST]).to_parquet(folder / "data/train-00000-of-00001.parquet")
    source = Source.parse(f"hf:{folder}")
    assert [(d.passages[1].text, d.passages[1].form) for d in source.documents()] == [
        ("print(3)", "python"),
        ("int a;", "cpp"),
    ]
    before = source.fingerprint()
    datasets.Dataset.from_list([{"text": "One."}]).to_parquet(folder / "data/train-00000-of-00001.parquet")
    assert source.fingerprint() != before
    assert [d.passages for d in source.documents()] == [(Passage("One."),)]


@pytest.mark.parametrize("cause", ["Dataset 'a/b' is a gated dataset on the Hub.", "Cannot access gated repo for url"])
def test_a_gated_data_set_says_how_to_get_access(monkeypatch, cause):
    def refuse(*_):
        raise OSError(cause)

    monkeypatch.setattr("data_prep.sources.huggingface._hub_entry", refuse)
    with pytest.raises(UserError, match=r"accept its terms at https://huggingface.co/datasets/a/b.*HF_TOKEN"):
        Source.parse("hf:a/b").fingerprint()


def test_a_loading_script_is_never_run(datasets, tmp_path):
    folder = tmp_path / "apps"
    folder.mkdir()
    (folder / "train.jsonl").write_text(json.dumps(ROWS[0]))
    (folder / "apps.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="never run"):
        texts(f"hf:{folder}")
    assert not (tmp_path / "ran").exists()
