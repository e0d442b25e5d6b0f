"""One reader per kind of input, each yielding `Document`s."""

from data_prep.errors import needs_extra

with needs_extra("prep"):
    from data_prep.sources.memory import Texts, sources_of
    from data_prep.sources.source import SOURCES, Source

__all__ = ["SOURCES", "Source", "Texts", "sources_of"]
