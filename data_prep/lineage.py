"""What a model and its `--init` ancestors trained on, so that evaluation can leave that text out.

A bundle only names the data sets. A run also keeps hashes of their training text, with which one can test a text.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import safetensors.numpy

from data_prep.checksums import checksum, is_intact
from data_prep.dataset import Dataset, HashedText
from data_prep.errors import UserError
from data_prep.files import read_record, write_atomically, write_record

FORMAT, RECEIPT = 1, "files.json"

Corpus = Callable[[], Iterator[HashedText]]  # one data set's, a shard at a time


@dataclass(frozen=True)
class Lineage:
    editions: tuple[str | None, ...] = (None,)  # of each data set. None stands for those that nothing records
    kept_in: Path | None = None  # a run's folder of hashes
    data: Path | None = None  # where the last data set was

    def corpora(self, datasets: Sequence[Dataset] = ()) -> dict[str, Corpus]:
        """By edition, those that the run or any of these data sets has."""
        return {edition: found for edition in self.editions if edition and (found := self._corpus(edition, datasets))}

    def keep(self, folder: Path, dataset: Dataset) -> None:
        """Writes to `folder` what it lacks, as far as that can be found."""
        for edition, corpus in self.corpora([dataset]).items():
            if not (folder / edition / RECEIPT).exists():
                (place := folder / edition).mkdir(parents=True, exist_ok=True)
                checksums = []
                for number, text in enumerate(corpus()):
                    write_atomically(path := place / f"{number}.safetensors", safetensors.numpy.save(text._asdict()))
                    checksums.append(checksum(path))
                write_record(place / RECEIPT, {"checksums": checksums}, version=FORMAT)

    def _corpus(self, edition: str, datasets: Sequence[Dataset]) -> Corpus | None:
        if self.kept_in and (self.kept_in / edition / RECEIPT).exists():
            folder = self.kept_in / edition
            return lambda: _kept(folder)
        if open_already := [dataset for dataset in datasets if dataset.snapshot["edition"] == edition]:
            return open_already[0].training_text
        for path in filter(None, [*(dataset.path for dataset in datasets), self.data]):
            with suppress(UserError):  # another data set, or none
                return Dataset(path, snapshot={"edition": edition}).training_text
        return None


def _kept(folder: Path) -> Iterator[HashedText]:
    for number, expected in enumerate(read_record(folder / RECEIPT, version=FORMAT, keys=("checksums",))["checksums"]):
        if not is_intact(path := folder / f"{number}.safetensors", expected):
            raise UserError(f"{path} is missing or damaged: restore it, or delete {folder} to go by the data set alone")
        yield HashedText(**safetensors.numpy.load(path.read_bytes()))
