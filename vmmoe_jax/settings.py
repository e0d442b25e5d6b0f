"""Typed `key=value` settings: a field's annotation says what its key takes."""

import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

import yaml

from data_prep.errors import UserError

# A number's type carries its test, and the words for what passes it.
Count = Annotated[int, lambda value: value >= 1, "a whole number from 1"]
Natural = Annotated[int, lambda value: 0 <= value < 2**31, "a whole number from 0 to 2147483647"]
Positive = Annotated[float, lambda value: 0 < value < math.inf, "a number above 0"]
Weight = Annotated[float, lambda value: 0 <= value < math.inf, "a number from 0"]
Share = Annotated[float, lambda value: 0 <= value <= 1, "a number from 0 to 1"]
Rate = Annotated[float, lambda value: 0 <= value < 1, "a number from 0 to below 1"]


def parse_yaml(content: bytes, origin: str) -> Any:
    try:
        return yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error


def parse_overrides(overrides: Sequence[str], *, example: str) -> dict[str, Any]:
    settings = {}
    for override in overrides:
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


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """In words, over the keys of `before`. Empty if there are none."""
    return "; ".join(f"{key} was {value}, not {after[key]}" for key, value in before.items() if value != after[key])


def _checked(key: str, value: Any, kind: Any) -> Any:
    """`value` as the annotated `kind`, or an error that says what the key takes."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        number_type, passes, wanted = arguments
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
        wanted = {bool: "true or false", str: "a name"}[kind]
        if isinstance(value, kind):
            return value
    raise UserError(f"{key} takes {wanted}, not {value!r}")
