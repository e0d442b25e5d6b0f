"""Matches the sources that a command names with those that the data set holds already."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from data_prep.checksums import digest
from data_prep.document import Document, LeftOut
from data_prep.errors import UserError
from data_prep.manifest import Manifest, StoredSource
from data_prep.splits import HELD_OUT, Split, split_named


class Source(Protocol):
    """It may also have `as_`: "train", "validation" or "test", the split that takes all of its documents."""

    @property
    def domain(self) -> str: ...

    @property
    def kind(self) -> str: ...

    @property
    def location(self) -> str: ...

    def fingerprint(self) -> str:
        """A digest of the inputs' content."""
        ...

    def size(self) -> int:
        """Roughly how many bytes of text there are."""
        ...

    def documents(self) -> Iterator[Document | LeftOut]:
        """In the same order every time."""
        ...


@dataclass(frozen=True)
class Step:
    """One source of the data set to be."""

    stored: StoredSource
    source: Source | None = None  # None if the command does not name it, and it stays as it is
    size: int = 0
    changed: bool = False  # new or edited


def given_split(source: Source) -> Split | None:
    return split_named(getattr(source, "as_", None))


def describe(sources: Sequence[Source], max_concepts: int | None) -> list[Step]:
    """A step for each source, as if all were new."""
    steps = []
    for source in sources:
        location, fingerprint, size = Path(source.location).resolve(), source.fingerprint(), source.size()
        given = given_split(source)
        stored = StoredSource(
            domain=source.domain,
            kind=source.kind,
            name=location.name,
            place=digest(str(location)),
            fingerprint=fingerprint,
            max_concepts=None if given in HELD_OUT else max_concepts,  # a test set is taken whole
            as_=None if given is None else given.name.lower(),
        )
        steps.append(Step(stored, source, size, changed=True))
    return steps


def plan(manifest: Manifest, named: Sequence[Step], out: Path) -> list[Step]:
    """The stored sources in their order, then the new ones: so adding a source moves no concept's id."""
    steps, new = [Step(stored) for stored in manifest.sources], list(named)
    # The same content is the same source, wherever it has moved. Failing that, the same place is an edit of it.
    for attribute in ("fingerprint", "place"):
        for number, step in enumerate(steps):
            matches = (other for other in new if _agree(step.stored, other.stored, attribute))
            if step.source is None and (match := next(matches, None)):
                new.remove(match)
                steps[number] = _again(step.stored, match, out)
    _refuse_ambiguity(steps, new, out)
    # Those given as held out go first, so that their copies stay out of training.
    steps += [step for step in new if step.stored.is_held_out]
    new = [step for step in new if not step.stored.is_held_out]
    # Under a limit the small sources go next, so that what they leave of their share passes to the large ones.
    new.sort(key=lambda step: 0 if step.stored.max_concepts is None else step.size)
    return steps + [replace(step, stored=replace(step.stored, sharers=len(new) - n)) for n, step in enumerate(new)]


def _agree(stored: StoredSource, named: StoredSource, attribute: str) -> bool:
    return all(getattr(stored, name) == getattr(named, name) for name in ("domain", "kind", "as_", attribute))


def _again(stored: StoredSource, named: Step, out: Path) -> Step:
    now = named.stored
    if now.max_concepts != stored.max_concepts:
        then = "no --max-concepts" if stored.max_concepts is None else f"--max-concepts {stored.max_concepts}"
        raise UserError(f"{out} took {stored.name!r} with {then}: give the same, or prepare a new folder")
    updated = replace(stored, name=now.name, place=now.place, fingerprint=now.fingerprint)
    return replace(named, stored=updated, changed=now.fingerprint != stored.fingerprint)


def _refuse_ambiguity(steps: Sequence[Step], new: Sequence[Step], out: Path) -> None:
    edited = None
    for step in steps:
        stored = step.stored
        if step.changed:
            edited = stored
        elif step.source is None and edited:
            raise UserError(
                f"{edited.name!r} has changed, which may change what counts as a duplicate in {stored.name!r} "
                f"(domain {stored.domain!r}): name that source too, or prepare a new folder"
            )
        elif step.source is None and any(
            other.stored.fingerprint == stored.fingerprint and other.stored.as_ != stored.as_ for other in new
        ):
            then = f"as={stored.as_}" if stored.as_ else "no as="
            raise UserError(f"{out} took {stored.name!r} with {then}, and keeps its splits: prepare a new folder")
        elif step.source is None and any(other.stored.domain == stored.domain for other in new):
            raise UserError(
                f"the domain {stored.domain!r} of {out} comes from another source, {stored.name!r}: "
                "name both to add this one to it, choose another domain with NAME=, or prepare a new folder"
            )
        elif step.source is None and any(
            other.stored.place == stored.place and other.stored.as_ == stored.as_ for other in new
        ):
            raise UserError(
                f"{out} already holds {stored.name!r} as the domain {stored.domain!r}, perhaps with older text: "
                "name it that way too, or prepare a new folder"
            )
        if (
            any(not other.stored.is_held_out for other in new)
            and step.source is not None
            and stored.max_concepts is not None
        ):
            raise UserError(
                f"{out} has already shared out --max-concepts {stored.max_concepts}: name only the new sources, "
                "in domains of their own, to give them their own limit, or prepare a new folder"
            )
