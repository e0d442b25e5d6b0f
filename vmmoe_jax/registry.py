"""Every part that can be chosen by name, and how a plug-in adds one. docs/extending.md has each kind's interface."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from data_prep.errors import UserError
from data_prep.registry import Registry


def _built_in(kind: str, package: str, **places: str) -> Registry:
    return Registry(kind, {name: f"vmmoe_jax.{package}.{place}" for name, place in places.items()})


HEADS = _built_in("head", "heads", mean="mean:MeanHead", rank="rank:RankHead", sample="sample:SampleHead")
LOSSES = _built_in("loss", "heads")
MIXERS = _built_in("mixer", "model", attention="layers:Attention", mamba="mamba:Mamba")
ROUTERS = _built_in("router", "model", softmax="moe:SoftmaxRouter", xmoe="moe:XMoERouter")
OPTIMIZERS = _built_in("optimizer", "training", adamw="optimizers:adamw", muon="optimizers:muon")
DECODERS = _built_in("decoder", "decoders", nearest="base:nearest", jxm="base:published", ielab="base:published")
BASELINES = _built_in(
    "baseline",
    "evaluation",
    mean="baselines:Mean",
    copy_last="baselines:CopyLast",
    ema="baselines:EMA",
    ridge="baselines:Ridge",
)
_BY_KIND = {each.kind: each for each in (HEADS, LOSSES, MIXERS, ROUTERS, OPTIMIZERS, DECODERS, BASELINES)}


def register[Part](kind: str, name: str, *, settings: type | None = None) -> Callable[[Part], Part]:
    """A decorator that makes a head, loss, mixer, router, optimizer, baseline, decoder or source known as `name`.

    A class declares its config keys as a dataclass in its attribute `Settings`. A function gives that as `settings`.
    """
    if kind == "source":
        from data_prep.sources import SOURCES as registry  # needs the prep extra
    elif kind in _BY_KIND:
        registry = _BY_KIND[kind]
    else:
        raise UserError(f"{kind!r} is not a kind of part: the kinds are {', '.join(_BY_KIND)} and source")

    def decorate(part: Any) -> Any:
        if settings:
            part.Settings = settings
        registry.add(name, part)
        return part

    return decorate


def import_plugin(module_or_file: str) -> None:
    """A module that is installed or in the working folder, or a `.py` file anywhere."""
    path = Path(module_or_file).absolute()
    folder, module = (path.parent, path.stem) if path.suffix == ".py" else (Path.cwd(), module_or_file)
    sys.path.append(str(folder))  # last, so that no file there takes the place of a library
    try:
        imported = importlib.import_module(module)
    except (ImportError, TypeError) as error:  # the second is for a name that starts with a dot
        raise UserError(f"the plug-in {module_or_file} cannot be imported: {error}") from error
    if path.suffix == ".py" and Path(imported.__file__ or "").resolve() != path.resolve():
        raise UserError(f"the plug-in {module_or_file} has the name of another module: rename it")
