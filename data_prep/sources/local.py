"""A file, a folder or a glob as a corpus."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from data_prep.document import Document, LeftOut
from data_prep.errors import UserError
from data_prep.sources import graphs, schemas
from data_prep.sources.folders import WILDCARD, base_folder, matches, walk
from data_prep.sources.formats import FORMATS, NATIVE, READERS, RECORDS, TABLE_OPTIONS, TO_CONVERT, RowFormat, assign
from data_prep.sources.lines import is_compressed, suffix_of, uncompressed
from data_prep.sources.options import Options
from data_prep.sources.row import NoText
from data_prep.sources.schemas import SCHEMAS
from data_prep.sources.selection import SPLIT, Selection

COMPRESSION = 3  # usual for text; gzip's own record of the size is wrong for large or joined files


class LocalFiles:
    def __init__(self, location: str, kind: str, options: Options) -> None:
        if not location:
            raise UserError("a source needs a location: [domain=][kind:]FILE, FOLDER or GLOB")
        self.location, self.kind, self.options = location, kind, options
        self.path = Path(os.path.expanduser(location))  # noqa: PTH111 (Path's raises on an unknown user)
        self.is_glob = bool(WILDCARD.search(location)) and not os.path.lexists(self.path)

    @property
    def name(self) -> str:
        with self._readable():
            if self.is_glob or self.path.is_dir():
                return self._base().resolve().name or "text"
        return uncompressed(self.path).stem

    def fingerprint(self) -> str:
        files, _ = self._list()
        # Here split=train is not the same as no split=, though `Options.given` has it so.
        salt = " ".join([*files.values(), *filter(None, [self.options.split])])
        with self._readable():
            return digest_files(files, base=self._base(), salt=salt)

    def size(self) -> int:
        files, _ = self._list()
        return sum(
            path.stat().st_size * (COMPRESSION if is_compressed(path) or kind == "parquet" else 1)
            for path, kind in self._wanted(files, Selection(self.options.split)).items()
        )

    def documents(self) -> Iterator[Document | LeftOut]:
        files, left_out = self._list()
        selection = Selection(self.options.split)
        files = self._wanted(files, selection)
        yield from left_out
        with self._readable():
            for item in self._read(files, selection):
                yield from selection.left_out()
                yield item
        selection.check(self.location)
        yield from selection.left_out()

    def _wanted(self, files: dict[Path, str], selection: Selection) -> dict[Path, str]:
        return {path: kind for path, kind in files.items() if selection.wants(path, has_rows=self._has_rows(kind))}

    def _has_rows(self, kind: str) -> bool:
        return isinstance(READERS[kind], RowFormat)

    def _read(self, files: dict[Path, str], selection: Selection) -> Iterator[Document | LeftOut]:
        for path, kind in files.items():
            schema = kind if kind in NATIVE else self.kind if self.kind in SCHEMAS else self.options.schema
            reader, options, has_text = READERS[kind], replace(self.options, schema=schema), False
            if isinstance(reader, RowFormat):
                items = schemas.documents(selection.rows(reader.rows(path, options), path), options)
            else:
                items = reader.read(path, options)
            try:
                for item in items:
                    has_text = True
                    yield item
            except NoText:
                # Settings and tables of figures lie beside many a corpus.
                is_bystander = self.path.is_dir() and len(files) > 1 and self.kind not in FORMATS and kind != "jsonl"
                if has_text or self.options.column or not is_bystander:
                    raise
                yield LeftOut("file with no known column; name one with ,column=", str(path))

    def _base(self) -> Path:
        if self.is_glob:
            return base_folder(self.path)
        return self.path if self.path.is_dir() else self.path.parent

    def _list(self) -> tuple[dict[Path, str], list[LeftOut]]:
        """The files to read, each with its kind, and the rest."""
        with self._readable():
            found = list(self._find())
            paths = [item for item in found if isinstance(item, Path)]
            # A page is at least text, so a kind that is named may take it as it stands.
            files = self._assign_kinds([path for path in paths if suffix_of(path) not in TO_CONVERT or _is_page(path)])
            left_out = [item for item in found if isinstance(item, LeftOut)]
            left_out += [LeftOut(_why_unread(path), str(path)) for path in paths if path not in files]
            if not files:
                raise UserError(self._why_nothing(left_out))
            if not any(path.stat().st_size for path in files):
                raise UserError(f"{self.location} is empty")
        self.options.allow(*self._usable_options(set(files.values())), SPLIT, of=self.location)
        return files, left_out

    def _find(self) -> Iterable[Path | LeftOut]:
        if self.is_glob:
            return matches(self.path)
        if self.path.is_dir():
            return walk(self.path)
        if self.path.is_file():
            return [self.path]
        if self.path.exists():
            raise UserError(f"{self.location} is a pipe or a device, which cannot be read twice: save it to a file")
        raise UserError(f"{self.location} does not exist")

    def _assign_kinds(self, paths: list[Path]) -> dict[Path, str]:
        return assign(paths, self.kind, is_folder=self.path.is_dir())

    def _usable_options(self, kinds: set[str]) -> Iterable[str]:
        return dict.fromkeys(name for kind in sorted(kinds) for name in READERS[kind].options)

    def _why_nothing(self, left_out: list[LeftOut]) -> str:
        if not left_out:
            return f"{self.location} matches no file" if self.is_glob else f"{self.location} is empty"
        if self.path.is_file() and (form := TO_CONVERT.get(suffix_of(self.path))):
            return f"{self.location} must be converted to {form} first: {suffix_of(self.path)} files are not read"
        name_kind = f"name its kind ({', '.join(FORMATS)}), as in text:{self.location}"
        if self.kind in SCHEMAS:
            name_kind = f"name its kind ({', '.join(RECORDS)}), as in jsonl:{self.location},schema={self.kind}"
        if self.path.is_file():
            return f"the suffix of {self.location} does not say how to read it: {name_kind}"
        reasons = ", ".join(f"{reason}: {count}" for reason, count in Counter(x.reason for x in left_out).items())
        remedy = f"list the files with a glob, or {name_kind}"
        if any(suffix_of(Path(item.origin)) in TO_CONVERT for item in left_out):
            remedy = "convert them first"
        return f"{self.location} holds no file to read ({reasons}): {remedy}"

    @contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"{error.filename or self.location} cannot be read: {error.strerror}") from error


class GraphFiles(LocalFiles):
    """Files that are read together, because a chain may cross from one to another."""

    def _assign_kinds(self, paths: list[Path]) -> dict[Path, str]:
        tables = [path for path in paths if suffix_of(path) in FORMATS["csv"].suffixes]
        return dict.fromkeys(tables if self.path.is_dir() and tables else paths, "graph")

    def _usable_options(self, kinds: set[str]) -> Iterable[str]:
        return (*TABLE_OPTIONS, "relation", "seed")

    def _has_rows(self, kind: str) -> bool:
        return True

    def _read(self, files: dict[Path, str], selection: Selection) -> Iterator[Document | LeftOut]:
        return graphs.read(files, self.options, selection)


def _is_page(path: Path) -> bool:
    return "htm" in suffix_of(path)


def _why_unread(path: Path) -> str:
    form = TO_CONVERT.get(suffix_of(path))
    return f"file that must be converted to {form} first" if form else "other kind of file"


def digest_files(paths: Iterable[Path], *, base: Path, salt: str) -> str:
    """A digest of files' names under `base` and of their bytes. `salt` says how they are read."""
    digest = hashlib.sha256(salt.encode())
    for path in paths:
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        digest.update(os.fsencode(path.relative_to(base).as_posix()) + b"\0" + content)
    return digest.hexdigest()
