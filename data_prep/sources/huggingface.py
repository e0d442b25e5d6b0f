"""A Hugging Face data set, streamed from the Hub or from a folder. `datasets` runs no loading script."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from data_prep.document import Document, LeftOut
from data_prep.errors import UserError, needs_extra
from data_prep.sources import schemas
from data_prep.sources.folders import content_files
from data_prep.sources.local import digest_files
from data_prep.sources.options import ROW_OPTIONS, Options
from data_prep.sources.parquet import BATCH
from data_prep.sources.row import Row


class HuggingFace:
    def __init__(self, location: str, options: Options) -> None:
        options.allow(*ROW_OPTIONS, "split", "config", "folder", "revision", of="hf:")
        if not location or "://" in location:
            raise UserError(f"hf:{location} should name a data set or a local folder, as in hf:deepmind/code_contests")
        self.location, self.path = location, Path(location).expanduser()
        self.name = self.path.resolve().name
        self.options = replace(options, schema=options.schema or schemas.implied_by(self.name, options))

    def fingerprint(self) -> str:
        with self._explained():
            if self.path.is_dir():
                return digest_files(content_files(self.path), base=self.path, salt="hf")
            return f"{self._hub().id}@{self._hub().sha}"

    def size(self) -> int:
        with self._explained():
            if self.path.is_dir():
                return sum(path.stat().st_size for path in content_files(self.path))
            split = (self._open().info.splits or {}).get(self.options.own_split)
            return int(split and split.num_bytes or sum(file.size or 0 for file in self._hub().siblings))  # noqa: RUF021

    def documents(self) -> Iterator[Document | LeftOut]:
        return schemas.documents(self._rows(), self.options)

    def _rows(self) -> Iterator[Row]:
        with self._explained():
            # As Arrow, so that no image or sound is decoded.
            batches = self._open().with_format("arrow").iter(BATCH)
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), start=1):
                yield Row.of(record, f"hf:{self.location}, row {number}")

    def _open(self) -> Any:
        with needs_extra("hf"):
            import datasets

        options = self.options
        if (self.path / "state.json").is_file() or (self.path / "dataset_dict.json").is_file():
            options.allow(*ROW_OPTIONS, "split", of="a data set from save_to_disk")
            saved = datasets.load_from_disk(str(self.path))
            if not isinstance(saved, dict):
                if options.split not in (None, str(saved.split or "train")):
                    raise UserError(f"hf:{self.location} was saved as one split: leave out ,split={options.split}")
                return saved
            if options.own_split not in saved:
                raise UserError(f"hf:{self.location} has the splits {', '.join(saved)}: add ,split=NAME")
            return saved[options.own_split]
        # The commit is pinned, so that the rows are those of the fingerprint.
        name, commit = (str(self.path.resolve()), None) if self.path.is_dir() else (self._hub().id, self._hub().sha)
        return datasets.load_dataset(
            name, options.config, data_dir=options.folder, split=options.own_split, revision=commit, streaming=True
        )

    def _hub(self) -> Any:
        if self.path.exists():
            raise UserError(f"hf:{self.location} is a file: name its folder, or leave out hf:")
        return _hub_entry(self.location, self.options.revision)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the library and those under it share no base class
            cause = " ".join(str(error).split())[:300]
            remedy = "check the name, and ,config= and ,split= after it"
            if "scripts are no longer supported" in cause:
                remedy = "a loading script is never run; for the Hub's Parquet copy, add ,revision=refs/convert/parquet"
            elif "is a gated dataset" in cause or "Cannot access gated repo" in cause:
                remedy = (
                    f"it is gated, so accept its terms at https://huggingface.co/datasets/{self.location}, "
                    "and then run `hf auth login` or set HF_TOKEN"
                )
            raise UserError(f"hf:{self.location} cannot be read ({cause}): {remedy}") from error


@cache
def _hub_entry(name: str, revision: str | None) -> Any:
    with needs_extra("hf"):
        from huggingface_hub import dataset_info

    return dataset_info(name, revision=revision, files_metadata=True)
