"""A TensorFlow Datasets data set that is already built, read without TensorFlow, its builder's code or the network."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.document import Document, LeftOut
from data_prep.errors import UserError, needs_extra
from data_prep.sources import schemas
from data_prep.sources.local import digest_files
from data_prep.sources.options import ROW_OPTIONS, Options
from data_prep.sources.parquet import BATCH
from data_prep.sources.row import Row


class Tfds:
    def __init__(self, location: str, options: Options) -> None:
        options.allow(*ROW_OPTIONS, "split", of="tfds:")
        self.location, self.builder = location, _builder(location)
        info = self.builder.info
        if options.own_split not in info.splits:
            raise UserError(f"tfds:{location} has the splits {', '.join(info.splits)}: add ,split=NAME")
        if info.file_format is None or info.file_format.value != "array_record":
            raise UserError(f"tfds:{location} is not stored as ArrayRecord: {_how_to_build(info.name)}")
        self.name = str(info.name)
        self.options = replace(options, schema=options.schema or schemas.implied_by(self.name, options))

    def fingerprint(self) -> str:
        return digest_files(self._files(), base=Path(self.builder.data_dir), salt="tfds")

    def size(self) -> int:
        return int(self.builder.info.splits[self.options.own_split].num_bytes) or sum(
            f.stat().st_size for f in self._files()
        )

    def documents(self) -> Iterator[Document | LeftOut]:
        return schemas.documents(self.rows(), self.options)

    def _files(self) -> list[Path]:
        files = [Path(path) for path in self.builder.info.splits[self.options.own_split].filepaths]
        if missing := [file for file in files if not file.is_file()]:
            raise UserError(f"{missing[0]} is missing: {_how_to_build(self.name)}")
        return files

    def rows(self) -> Iterator[Row]:
        try:
            source = self.builder.as_data_source(split=self.options.own_split)
            for start in range(0, len(source), BATCH):
                numbers = range(start, min(start + BATCH, len(source)))
                for number, record in zip(numbers, source.__getitems__(list(numbers)), strict=True):
                    yield Row.of(_plain(record), f"tfds:{self.location}, row {number + 1}")
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(f"tfds:{self.location} cannot be read ({str(error)[:200]!r})") from error


def _builder(location: str) -> Any:
    if "://" in location + os.environ.get("TFDS_DATA_DIR", ""):
        raise UserError(f"tfds:{location} must be on this machine, and so must TFDS_DATA_DIR: copy it here first")
    with needs_extra("tfds"):
        from tensorflow_datasets.core import read_only_builder, registered
        from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # some releases look in a public bucket for a data set's description
    folder = Path(location).expanduser()
    try:
        if not folder.is_dir():
            return read_only_builder.builder_from_files(location, data_dir=os.environ.get("TFDS_DATA_DIR"))
        built = sorted(file.parent for file in folder.rglob("dataset_info.json"))
        if len(built) != 1:
            found = ", ".join(map(str, built[:5])) or "none"
            raise UserError(
                f"tfds:{location} should hold one built data set, with its dataset_info.json; found {found}"
            )
        return read_only_builder.builder_from_directory(built[0])
    except registered.DatasetNotFoundError as error:
        raise UserError(
            f"tfds:{location} is neither a folder nor a data set in TFDS_DATA_DIR: {_how_to_build(location)}"
        ) from error
    except (OSError, ValueError) as error:
        raise UserError(f"tfds:{location} cannot be read ({str(error)[:200]!r})") from error


def _how_to_build(name: str) -> str:
    return (
        f"build it with `tfds build {name} --file_format=array_record`. That command needs TensorFlow, which VMMoE "
        "does not install: see docs/sources.md"
    )


def _plain(value: Any) -> Any:
    """TFDS gives text as bytes, and lists as arrays."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_plain(part) for part in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
