"""GLUE and BATS as they are published."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from data_prep.errors import UserError
from data_prep.sources import Source
from data_prep.tasks.bats import Pair, read_bats
from data_prep.tasks.glue import TASKS, Example, read_tasks

A, B = '"An open quote, and more', "A second text."
# GLUE's own download: the folder, its header, a row, and the label that the row stands for.
DOWNLOAD = {
    "mnli": (
        "MNLI",
        "index\tgenre\tsentence1\tsentence2\tlabel1\tgold_label",
        f"0\tslate\t{A}\t{B}\tneutral\tcontradiction",
        2,
    ),
    "cola": ("CoLA", "", f"gj04\t0\t*\t{A}", 0),
    "sst2": ("SST-2", "sentence\tlabel", f"{A} \t1", 1),
    "qqp": ("QQP", "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate", f"7\t8\t9\t{A}\t{B}\t1", 1),
    "qnli": ("QNLI", "index\tquestion\tsentence\tlabel", f"0\t{A}\t{B}\tnot_entailment", 1),
    "mrpc": ("MRPC", "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String", f"0\t1\t2\t{A}\t{B}", 0),
    "stsb": ("STS-B", "index\tyear\tsentence1\tsentence2\tscore", f"0\t2012\t{A}\t{B}\t3.800", 3.8),
}
# TFDS and Hugging Face agree on these.
COLUMNS = {
    "mnli": ("premise", "hypothesis"),
    "cola": ("sentence",),
    "sst2": ("sentence",),
    "qqp": ("question1", "question2"),
    "qnli": ("question", "sentence"),
    "mrpc": ("sentence1", "sentence2"),
    "stsb": ("sentence1", "sentence2"),
}


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\r\n" for line in lines), "utf-8")


def record(key):
    return {"idx": 0, "label": DOWNLOAD[key][-1]} | dict(zip(COLUMNS[key], (A, B), strict=False))


def expected(key):
    example = Example((A, B)[: len(COLUMNS[key])], DOWNLOAD[key][-1])
    return [example] * 3, [example] * len(TASKS[key].dev_splits), 0


def test_all_seven_tasks_are_read_from_the_download_and_from_parquet(tmp_path):
    for key, (name, header, row, _) in DOWNLOAD.items():
        (tmp_path / "hub" / key).mkdir(parents=True)
        for split, count in {"train": 3, "test": 5, **dict.fromkeys(TASKS[key].dev_splits, 1)}.items():
            write(tmp_path / "download" / name / f"{split.replace('validation', 'dev')}.tsv", header, *[row] * count)
            table = pyarrow.Table.from_pylist([record(key)] * count)
            pyarrow.parquet.write_table(table, tmp_path / "hub" / key / f"{split}-00000-of-00001.parquet")
    write(tmp_path / "download/MRPC/dev_ids.tsv", "1\t2")
    for form in ("download", "hub"):
        assert read_tasks(str(tmp_path / form)) == ({key: expected(key) for key in TASKS}, {})


def test_glue_and_translations_are_read_from_tfds(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))

    def build(name, config, features, splits):
        class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")
            BUILDER_CONFIGS = (tfds.core.BuilderConfig(name=config),)

            def _info(self):
                return tfds.core.DatasetInfo(builder=self, features=features)

            def _split_generators(self, dl_manager):
                return {split: self._generate_examples(rows) for split, rows in splits.items()}

            def _generate_examples(self, rows):
                yield from enumerate(rows)

        Builder.name = name
        Builder(data_dir=tmp_path, file_format="array_record").download_and_prepare()

    text, label = tfds.features.Text(), tfds.features.ClassLabel(names=TASKS["mnli"].classes)
    features = tfds.features.FeaturesDict({"premise": text, "hypothesis": text, "label": label})
    row = {"premise": A, "hypothesis": B, "label": "contradiction"}
    build("glue", "mnli", features, {"train": [row] * 3, **{split: [row] for split in TASKS["mnli"].dev_splits}})
    found, absent = read_tasks("tfds:glue")
    assert found == {"mnli": expected("mnli")}
    assert len(absent) == 6

    build("wmt14_translate", "de-en", tfds.features.Translation(["de", "en"]), {"train": [{"de": "Ja", "en": "Yes"}]})
    (document,) = Source.parse("tfds:wmt14_translate/de-en").documents()
    assert [passage.text for passage in document.passages] == ["Yes", "Ja"]


def test_a_task_in_another_release_is_read_and_its_unlabelled_rows_are_counted(tmp_path):
    rows = [json.dumps({"sentence1": A, "sentence2": B, "gold_label": label}) for label in ("neutral", "-")]
    for split in ("train", "dev"):
        write(tmp_path / f"mnli/multinli_1.0_{split}.jsonl", *rows)
    write(tmp_path / "sts_b/stsb-en-train.csv", '"One, two",Three,4.5')
    write(tmp_path / "sts_b/stsb-en-dev.csv", "One, two;Three;4.5")
    found, _ = read_tasks(str(tmp_path))
    assert found["mnli"] == ([Example((A, B), 1)], [Example((A, B), 1)], 2)
    scored = [Example(("One, two", "Three"), 4.5)]
    assert read_tasks(str(tmp_path / "sts_b"))[0] == {"stsb": (scored, scored, 0)}


@pytest.mark.parametrize(
    ("name", "lines", "tasks", "message"),
    [
        ("dev.tsv", ["sentence\tlabel", "Fine.\t2"], None, r"dev.tsv, line 2: '2' is not a label of SST-2"),
        ("dev.tsv", ["sentence\tlabel", "Fine."], None, "None is not a label"),
        ("dev.tsv", ["index\tsentence", "0\tFine."], None, "expected the columns of SST-2"),
        ("dev.tsv", ["sentence\tlabel"], None, "no labelled dev example"),
        ("dev.tsv", ["sentence\tlabel", "\t1"], None, "a column of SST-2 with no text"),
        ("test.tsv", [], None, "file with 'dev' in its name"),
        ("train.csv", [], None, "several formats"),
        ("dev.tsv", [], ["QQP"], "no folder named QQP"),
        ("dev.tsv", [], ["rte"], "is not one of MNLI"),
    ],
)
def test_a_mistake_in_glue_is_named(tmp_path, name, lines, tasks, message):
    write(tmp_path / "SST-2/train.tsv", "sentence\tlabel", "Good.\t1")
    write(tmp_path / "SST-2" / name, *lines)
    with pytest.raises(UserError, match=message):
        read_tasks(str(tmp_path), tasks)


def test_bats_is_read_as_it_unpacks_or_renamed(tmp_path):
    write(tmp_path / "BATS_3.0/4_Lexicographic_semantics/L10 [antonyms - binary].txt", "hot\tcold/ice_cold", "")
    write(tmp_path / "BATS_3.0/1_Inflectional_morphology/I01 [noun - plural_reg].txt", "car\tcars")
    write(tmp_path / "BATS_3.0/metadata.json", "{}")
    write(tmp_path / "flat/l10.TXT", "\ufeffHot\tcold/ice_cold/")
    write(tmp_path / "flat/I1.txt", "car\tcars\t")
    relations = read_bats(tmp_path / "BATS_3.0")
    assert relations == read_bats(tmp_path / "flat")
    assert relations["L10"] == [Pair("hot", ("cold", "ice cold"), "The opposite of hot is")]
    assert relations["I1"][0].sentence("cars") == "The plural of car is cars."

    with pytest.raises(UserError, match="are the same relation"):
        read_bats(tmp_path)
    with pytest.raises(UserError, match="is not a folder of BATS"):
        read_bats(tmp_path / "absent")
    write(tmp_path / "flat/I1.txt", "car\tcars", "bus")
    with pytest.raises(UserError, match=r"I1.txt, line 2: expected a word"):
        read_bats(tmp_path / "flat")
