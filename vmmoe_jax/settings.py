"""Typed `key=value` settings: a field's annotation says what its key takes."""

import dataclasses
import difflib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import yaml

from data_prep.errors import UserError

# A number's type carries its test, and the words for what passes it.
Count = Annotated[int, lambda value: 1 <= value < 2**31, "a whole number from 1 to 2147483647"]
Size = Annotated[int, lambda value: 1 <= value <= 2**17, "a whole number from 1 to 131072"]  # of an array's axis
Depth = Annotated[int, lambda value: 0 <= value <= 256, "a whole number from 0 to 256"]
Few = Annotated[int, lambda value: 1 <= value <= 4096, "a whole number from 1 to 4096"]  # what is walked one by one
Natural = Annotated[int, lambda value: 0 <= value < 2**31, "a whole number from 0 to 2147483647"]
Positive = Annotated[float, lambda value: 0 < value < math.inf, "a number above 0"]
Weight = Annotated[float, lambda value: 0 <= value < math.inf, "a number from 0"]
Share = Annotated[float, lambda value: 0 <= value <= 1, "a number from 0 to 1"]
Rate = Annotated[float, lambda value: 0 <= value < 1, "a number from 0 to below 1"]
_PLAIN_NUMBERS = {int: (int, math.isfinite, "a whole number"), float: (float, math.isfinite, "a number")}

# As Python gives them, or as the command line does.
Overrides = Mapping[str, Any] | Sequence[str]


def setting(key: str, default: Any) -> Any:
    """A field of a part's `Settings`, filled from the config key `key`. Those under `model.` travel with a bundle."""
    return dataclasses.field(default=default, metadata={"key": key})


def declared_keys(settings_class: type) -> dict[str, tuple[dataclasses.Field, Any]]:
    """Each key's field, and its kind."""
    fields = dataclasses.fields(settings_class) if dataclasses.is_dataclass(settings_class) else None
    if fields is None or not all("key" in field.metadata for field in fields):
        raise UserError(
            f"{settings_class.__qualname__} must be a dataclass whose fields are each a setting(key, default)"
        )
    kinds = get_type_hints(settings_class, include_extras=True)
    return {field.metadata["key"]: (field, kinds[field.name]) for field in fields}


def parse_yaml(content: bytes, origin: str) -> Any:
    try:
        return yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error


def parse_overrides(overrides: Overrides, *, example: str) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return {str(key): value for key, value in overrides.items()}
    settings = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise UserError(f"'{override}' is not a setting: write key=value, such as {example}")
        settings[key.strip()] = parse_yaml(value.encode(), override)
    return settings


def checked_settings(settings: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    """Each value as its key's kind. An unknown key is an error that suggests the nearest."""
    for key in settings:
        if key not in kinds:
            same_name = [known for known in kinds if known.rpartition(".")[2] == key.rpartition(".")[2]]
            nearest = dict.fromkeys([*same_name, *difflib.get_close_matches(key, kinds, n=1, cutoff=0)])
            raise UserError(f"unknown key '{key}': did you mean {' or '.join(map(repr, nearest))}?")
    return {key: _checked(key, value, kinds[key]) for key, value in settings.items()}


def grouped(options: Mapping[str, Any], *classes: type) -> list[Any]:
    """A function's keyword options, as the dataclasses whose fields they are."""
    names = [[field.name for field in dataclasses.fields(each)] for each in classes]
    if unknown := [name for name in options if not any(name in own for own in names)]:
        raise UserError(f"unknown option '{unknown[0]}': the options are {', '.join(itertools.chain(*names))}")
    return [each(**{n: options[n] for n in own if n in options}) for each, own in zip(classes, names, strict=True)]


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """In words, over the keys of `before`. Empty if there are none."""
    old, new = json.loads(json.dumps([before, after]))  # a stored tuple comes back as a list
    return "; ".join(f"{key} was {value}, not {new.get(key)}" for key, value in old.items() if value != new.get(key))


def _checked(key: str, value: Any, kind: Any) -> Any:
    """`value` as the annotated `kind`, or an error that says what the key takes."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated or kind in _PLAIN_NUMBERS:
        number_type, passes, wanted = arguments or _PLAIN_NUMBERS[kind]
        try:
            number = float(str(value))  # through text, since YAML reads 1e-3 as a string and True is no number
            if number_type(number) == number and passes(number):
                return number_type(number)
        except (ValueError, OverflowError):
            pass
    elif origin is tuple:
        wanted = "a list in brackets"
        if isinstance(value, list | tuple):
            return tuple(_checked(key, item, arguments[0]) for item in value)
    elif origin is dict:
        wanted = "names with values, such as {wiki: 2, code: 1}"
        if isinstance(value, dict):
            return {str(name): _checked(key, item, arguments[1]) for name, item in value.items()}
    elif origin is Literal:
        wanted = "one of " + ", ".join(arguments)
        if value in arguments:
            return value
    else:
        words = {bool: "true or false", str: "a name"}
        if not set(members := arguments if origin is UnionType else [kind]) <= words.keys():
            raise UserError(f"{key} is declared as {kind}: a setting is a bool, int, float, str, Literal or tuple")
        wanted = ", or ".join(map(words.__getitem__, members))
        if isinstance(value, kind):
            return value
    raise UserError(f"{key} takes {wanted}, not {value!r}")
