"""`[domain=][kind:]location[,option=value...]`, and which corpus each kind names."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from data_prep.checksums import digest
from data_prep.document import Document, LeftOut
from data_prep.errors import UserError
from data_prep.registry import Registry
from data_prep.sources.divide import divide_if_long
from data_prep.sources.formats import BY_SUFFIX, FORMATS
from data_prep.sources.huggingface import HuggingFace
from data_prep.sources.local import GraphFiles, LocalFiles
from data_prep.sources.options import OPTION, Options
from data_prep.sources.pairs import PARALLEL
from data_prep.sources.parallel import open_parallel
from data_prep.sources.schemas import SCHEMAS
from data_prep.sources.stdlib import StandardLibrary
from data_prep.sources.tfds import Tfds
from data_prep.splits import split_named


class Corpus(Protocol):
    """Whatever a location names. `Source` documents the methods."""

    @property
    def name(self) -> str: ...

    def fingerprint(self) -> str: ...

    def size(self) -> int: ...

    def documents(self) -> Iterator[Document | LeftOut]: ...


def _files(reader: Callable[[str, str, Options], Corpus], *kinds: str) -> dict[str, Callable[[str, Options], Corpus]]:
    def of_kind(kind: str) -> Callable[[str, Options], Corpus]:
        return lambda location, options: reader(location, kind, options)

    return {kind: of_kind(kind) for kind in kinds}


# Each kind is a function from a location and its options to a `Corpus`.
SOURCES = Registry(
    "source",
    _files(LocalFiles, *FORMATS, *SCHEMAS)
    | _files(GraphFiles, "conceptnet", "atomic", "triples")  # one reader, which tells the layouts apart file by file
    | {PARALLEL: open_parallel, "hf": HuggingFace, "tfds": Tfds, "stdlib": StandardLibrary},
    reserved=(BY_SUFFIX, "tsv", "vectors", "texts"),
)

SPEC = re.compile(r"(?:(?P<domain>[^=:/\\]+)=)?(?:(?P<kind>[A-Za-z][\w-]+):)?(?P<location>.*)", re.DOTALL)
AS = re.compile(r",\s*as=([^,]*)", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    domain: str
    kind: str
    location: str
    options: Options = field(default_factory=Options)
    as_: str | None = None  # the split that takes all of its documents

    @classmethod
    def parse(cls, spec: str, *, default_kind: str = BY_SUFFIX) -> "Source":
        spec, as_ = without_as(spec)
        domain, kind, location = _parts(spec)
        options = Options()
        if not os.path.lexists(location) and (found := _first_option(spec)):
            domain, kind, location = _parts(spec[:found])
            options = Options.parse(spec[found:])
        kind = (kind or default_kind).lower()
        kind = "csv" if kind == "tsv" else kind
        if kind != BY_SUFFIX and kind not in SOURCES:
            raise UserError(f"{spec}: '{kind}' is not a kind of source; the kinds are {', '.join(SOURCES.names())}")
        if options.schema not in (None, *SCHEMAS):
            raise UserError(f"schema={options.schema} should be one of {', '.join(SCHEMAS)}")
        if (options.schema or kind in SCHEMAS) and (options.column or options.rows or options.group):
            raise UserError(f"{spec}: a schema fixes the columns, so leave out column=, rows= and group=")
        if (options.prompt or options.response) and PARALLEL not in (kind, options.schema):
            raise UserError(f"{spec}: prompt= and response= are for the kind {PARALLEL}:, or ,schema={PARALLEL}")
        corpus = _corpus(kind, location, options)
        return cls((domain or "").strip() or corpus.name, kind, location, options, as_)

    def fingerprint(self) -> str:
        """A digest of the inputs' content, relative names and options. Missing or empty input is a `UserError`."""
        content = _corpus(self.kind, self.location, self.options).fingerprint()
        return digest([content, given]) if (given := self.options.given()) else content

    def size(self) -> int:
        """Roughly how many bytes of text there are, without reading them."""
        return _corpus(self.kind, self.location, self.options).size()

    def documents(self) -> Iterator[Document | LeftOut]:
        """Streams the documents, always in the same order."""
        corpus = _corpus(self.kind, self.location, self.options)
        yield from usable_documents(corpus.documents(), size=corpus.size())


def usable_documents(items: Iterable[Document | LeftOut], *, size: int) -> Iterator[Document | LeftOut]:
    for item in items:
        if isinstance(item, LeftOut):
            yield item
        elif any(passage.text.strip() for passage in item.passages):
            yield from divide_if_long(item, source_size=size)
        else:
            yield LeftOut("no text", item.origin)


def without_as(spec: str) -> tuple[str, str | None]:
    """Takes out `,as=SPLIT`, which every kind of source has, and which says nothing of how to read it."""
    start = None if os.path.lexists(_parts(spec)[2]) else _first_option(spec)
    if start is None or not (values := AS.findall(spec, start)):
        return spec, None
    if len({split_named(value) for value in values}) > 1:
        raise UserError(f"{spec}: as= is given twice")
    return spec[:start] + AS.sub("", spec[start:]), values[0].strip().lower()


def names_a_path(spec: str) -> bool:
    """Whether the spec's location exists, or is a pattern in a folder that does. `/*` opens a comment."""
    location = os.path.expanduser(_parts(spec[: _first_option(spec)])[2])  # noqa: PTH111 (Path's may raise)
    folder = os.path.dirname(location.partition("*")[0]) if "*" in location else ""  # noqa: PTH120
    return os.path.lexists(spec) or os.path.lexists(location) or os.path.lexists(folder.rstrip("/"))


def _parts(spec: str) -> tuple[str | None, str | None, str]:
    # A path may hold "=" or ":", so one that exists is taken whole. Path.exists would raise on a long name.
    match = None if os.path.lexists(spec) else SPEC.fullmatch(spec)
    domain, kind, location = match.groups() if match else (None, None, spec)
    if kind and os.path.lexists(f"{kind}:{location}"):
        return domain, None, f"{kind}:{location}"
    return domain, kind, location


def _first_option(spec: str) -> int | None:
    """Where the options start. A path may hold what looks like one, so the longest path that exists wins."""
    starts = [match.start() for match in OPTION.finditer(spec)]
    real = [start for start in starts if os.path.lexists(_parts(spec[:start])[2])]
    return real[-1] if real else next(iter(starts), None)


def _corpus(kind: str, location: str, options: Options) -> Corpus:
    return LocalFiles(location, kind, options) if kind == BY_SUFFIX else SOURCES[kind](location, options)
