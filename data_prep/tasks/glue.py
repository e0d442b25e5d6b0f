"""GLUE's tasks, from TFDS or from files, such as GLUE's own download and Hugging Face's copy."""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from data_prep.errors import UserError
from data_prep.sources import json_rows, parquet, tables
from data_prep.sources.formats import BY_SUFFIXES
from data_prep.sources.lines import suffix_of, uncompressed
from data_prep.sources.options import Options
from data_prep.sources.row import Row
from data_prep.sources.tfds import Tfds

TFDS = "tfds:"
TRAIN, DEV = {"train"}, {"dev", "validation", "valid"}  # words in a file's name
UNLABELLED = ("-", "-1", "-1.0")  # annotators who disagreed, or a test split
TOP_SCORE = 5

Layout = tuple[str, ...]  # the columns of the texts, and last the label's


@dataclass(frozen=True)
class Task:
    name: str
    metric: str  # the usual one
    classes: tuple[str, ...]  # in the order of their numbers; none for a score
    layouts: tuple[Layout, ...]
    headerless: Layout = ()  # by number, and the highest is the table's last
    dev_splits: tuple[str, ...] = ("validation",)  # in TFDS

    def layout(self, columns: Collection[str]) -> Layout | None:
        if self.headerless and list(columns)[-1:] == [max(self.headerless)]:
            return self.headerless
        return next((own for own in self.layouts if set(own) <= set(columns)), None)


_SINGLE = (("sentence", "label"), ("text", "label"))
_PAIR = ("sentence1", "sentence2", "label")
TASKS = {
    "mnli": Task(
        "MNLI",
        "accuracy",
        ("entailment", "neutral", "contradiction"),
        (("sentence1", "sentence2", "gold_label"), ("premise", "hypothesis", "label")),
        dev_splits=("validation_matched", "validation_mismatched"),
    ),
    "cola": Task("CoLA", "matthews", ("unacceptable", "acceptable"), _SINGLE, headerless=("4", "2")),
    "sst2": Task("SST-2", "accuracy", ("negative", "positive"), _SINGLE),
    "qqp": Task(
        "QQP",
        "f1",
        ("not_duplicate", "duplicate"),
        (("question1", "question2", "is_duplicate"), ("question1", "question2", "label")),
    ),
    "qnli": Task("QNLI", "accuracy", ("entailment", "not_entailment"), (("question", "sentence", "label"),)),
    "mrpc": Task("MRPC", "f1", ("not_equivalent", "equivalent"), (("#1_string", "#2_string", "quality"), _PAIR)),
    "stsb": Task("STS-B", "spearman", (), (("sentence1", "sentence2", "score"), _PAIR), headerless=("1", "2", "3")),
}


class Example(NamedTuple):
    texts: tuple[str, ...]
    label: float  # a class's number, or a score


class Splits(NamedTuple):
    train: list[Example]
    dev: list[Example]  # of all its parts: matched and mismatched, in and out of domain
    unlabelled: int


class Absent(UserError):
    """The location does not hold this task."""


def read_tasks(location: str, names: Sequence[str] | None = None) -> tuple[dict[str, Splits], dict[str, str]]:
    """The named tasks, or else all that are there, by key; and why each other one is not.

    `location` is `tfds:glue`, a folder with a folder for each task, or one of those.
    """
    if unknown := [name for name in names or () if _key(name) not in TASKS]:
        raise UserError(f"{unknown[0]!r} is not one of {', '.join(task.name for task in TASKS.values())}")
    found, absent = {}, {}
    for key in dict.fromkeys(map(_key, names or TASKS)):
        try:
            found[key] = _read_task(location, key)
        except Absent as error:
            if names:
                raise
            absent[TASKS[key].name] = str(error)
    if not found:
        raise UserError(f"found none of {', '.join(absent)}: {next(iter(absent.values()))}")
    return found, absent


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _read_task(location: str, key: str) -> Splits:
    task = TASKS[key]
    if location.startswith(TFDS):
        parts = _tfds_rows(f"{location.removeprefix(TFDS)}/{key}", task)
    else:
        folder = _folder(Path(os.path.expanduser(location)), key)  # noqa: PTH111 (Path's raises on an unknown user)
        parts = [chain(*(_file_rows(path, task) for path in _files(folder, words))) for words in (TRAIN, DEV)]
    read = [[_example(row, task) for row in rows] for rows in parts]
    train, dev = ([example for example in part if example] for part in read)
    if not (train and dev):
        raise UserError(f"{location} has no labelled {'dev' if train else 'training'} example of {task.name}")
    if not all(any(all(example.texts) for example in part) for part in (train, dev)):  # a few empty ones are usual
        raise UserError(f"{location} has a column of {task.name} with no text")
    return Splits(train, dev, unlabelled=sum(part.count(None) for part in read))


def _tfds_rows(location: str, task: Task) -> list[Iterator[Row]]:
    try:
        train = Tfds(location, Options())
    except UserError as error:
        raise Absent(str(error)) from error
    return [train.rows(), chain(*(Tfds(location, Options(split=split)).rows() for split in task.dev_splits))]


def _folder(root: Path, key: str) -> Path:
    if not root.is_dir():
        raise UserError(f"{root} is not a folder: name one that holds GLUE's tasks, or {TFDS}glue")
    found = [path for path in sorted(root.iterdir()) if path.is_dir() and _key(path.name) == key]
    if len(found) > 1:
        raise UserError(f"{found[0]} and {found[1]} are the same task: keep one")
    if not found and _key(root.resolve().name) != key:
        raise Absent(f"{root} has no folder named {TASKS[key].name}")
    return found[0] if found else root


def _files(folder: Path, words: set[str]) -> list[Path]:
    named = {path: set(re.findall("[a-z]+", uncompressed(path).stem.lower())) for path in sorted(folder.iterdir())}
    files = [
        path
        for path, own in named.items()
        if own & words and "ids" not in own  # MRPC comes with a dev_ids.tsv
        if BY_SUFFIXES.get(suffix_of(path)) in ("csv", "jsonl", "json", "parquet") and not path.name.startswith(".")
    ]
    if not files:
        raise UserError(f"{folder} has no TSV, CSV, JSON or Parquet file with '{min(words)}' in its name")
    if len({(suffix_of(path), path.suffix.lower()) for path in files}) > 1:
        raise UserError(f"{folder} has one split in several formats ({', '.join(p.name for p in files)}): keep one")
    return files


def _file_rows(path: Path, task: Task) -> Iterator[Row]:
    records = {"jsonl": json_rows.lines, "json": json_rows.whole, "parquet": parquet.rows}
    if reader := records.get(BY_SUFFIXES[suffix_of(path)]):
        return reader(path, Options())
    options = Options(quotes="no" if suffix_of(path) == ".tsv" else "yes")  # GLUE's sentences open with bare quotes
    openings = dict(tables.openings(path, options))
    for separator, opening in openings.items():
        if header := tables.find_header(opening, lambda names: task.layout(names) in task.layouts):
            return tables.rows(path, replace(options, separator=separator, header=header[0]))
    narrowest = {sign: min((len(row) for _, row in rows if row), default=0) for sign, rows in openings.items()}
    return tables.rows(path, replace(options, separator=max(narrowest, key=narrowest.__getitem__), header=0))


def _example(row: Row, task: Task) -> Example | None:
    if not (layout := task.layout(row.values)):
        wanted = "; or ".join(", ".join(columns) for columns in task.layouts)
        raise UserError(f"{row.origin}: expected the columns of {task.name}: {wanted}")
    *columns, last = layout
    given = str(row.values[last]).strip().lower()
    if given in UNLABELLED:
        return None
    try:
        label = task.classes.index(given) if given in task.classes else float(given)
    except ValueError:
        label = math.nan
    if not (label in range(len(task.classes)) if task.classes else 0 <= label <= TOP_SCORE):
        wanted = ", ".join(f"{n} or {name}" for n, name in enumerate(task.classes)) or f"a score from 0 to {TOP_SCORE}"
        raise UserError(f"{row.origin}: {row.values[last]!r:.60} is not a label of {task.name} ({wanted})")
    return Example(tuple(" ".join(row.text(column).split()) for column in columns), label)
