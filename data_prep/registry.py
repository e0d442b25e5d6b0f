"""Parts by name. The built-in ones are imported when first asked for, and plug-ins add their own."""

import functools
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

from data_prep.errors import UserError

ENTRY_POINTS = "vmmoe.plugins"


class Registry:
    def __init__(self, kind: str, built_in: Mapping[str, Any], *, reserved: tuple[str, ...] = ()) -> None:
        """A built-in part is the object itself, or its place as `module:name`."""
        self.kind, self.built_in, self._reserved = kind, tuple(built_in), reserved
        self._parts = dict(built_in)

    def add(self, name: str, part: Any) -> None:
        """A name has one owner, or a stored model could load with another's code. A notebook may define it again."""
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]+", name):
            raise UserError(f"{name!r} cannot name a {self.kind}: use two or more of a-z, 0-9, _ and -, a letter first")
        if name in (*self.built_in, *self._reserved) or _origin(self._parts.get(name, part)) != _origin(part):
            raise UserError(f"there is already a {self.kind} named '{name}': choose another name")
        self._parts[name] = part

    def names(self) -> list[str]:
        _import_installed_plugins()
        return list(self._parts)

    def __contains__(self, name: str) -> bool:
        return name in self._parts or name in self.names()

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise UserError(
                f"no {self.kind} is registered as {name!r} (there are: {', '.join(self.names()) or 'none'}). "
                "If it is a plug-in, import its module first, or pass --plugin MODULE"
            )
        part = self._parts[name]
        return pkgutil.resolve_name(part) if isinstance(part, str) else part


def _origin(part: Any) -> tuple[str | None, str | None]:
    return getattr(part, "__module__", None), getattr(part, "__qualname__", None)


@functools.cache
def _import_installed_plugins() -> None:
    from importlib.metadata import entry_points  # slow to import

    for entry_point in entry_points(group=ENTRY_POINTS):
        try:
            entry_point.load()
        except ImportError as error:
            raise UserError(f"the installed plug-in {entry_point.value} cannot be imported: {error}") from error
