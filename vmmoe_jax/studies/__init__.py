"""Experiments beside the main chain. Each function is a command, and refuses what it can before its slow imports."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_prep.errors import UserError, needs_extra
from data_prep.files import local_path
from vmmoe_jax import api
from vmmoe_jax.config import load_config
from vmmoe_jax.settings import Overrides


def run_slots(
    data: Path, out: Path, *, recipe: str, overrides: Overrides, encoder: str | None, split: str
) -> dict[str, Any]:
    from data_prep.splits import held_out_split
    from vmmoe_jax.studies.slots.config import SlotConfig

    config = SlotConfig.of(recipe, overrides)
    with needs_extra("prep"):
        from vmmoe_jax.studies.slots.study import train_slots
    return train_slots(config, local_path(data), local_path(out), encoder=encoder, split=held_out_split(split))


def run_glue(
    models: Sequence[Path], glue: str, *, tasks: str | None, max_train: int | None, encoder: str | None
) -> dict[str, Any]:
    from data_prep.tasks.glue import read_tasks

    data, absent = read_tasks(glue, tasks.split(",") if tasks else None)
    from vmmoe_jax.inference.stored import named
    from vmmoe_jax.studies.glue import study_glue

    loaded = {name: api.load(path, encoder=encoder) for name, path in named(list(map(local_path, models))).items()}
    return study_glue(loaded, data, max_train=max_train) | {"absent": absent}


def run_analogies(
    model: Path, bats: Path, *, questions: int | None, samples: int, data: Path | None, encoder: str | None, **how: Any
) -> dict[str, Any]:
    """`how` is for `Model.decode`."""
    from data_prep.tasks.bats import read_bats

    pairs = read_bats(local_path(bats))
    from vmmoe_jax.studies.analogies import study_analogies

    loaded = api.load(model, data=data, encoder=encoder)
    result = study_analogies(
        loaded, pairs, functools.partial(loaded.decode, **how), questions=questions, samples=samples
    )
    return result | {"retrieved": how["decoder"] == "nearest"}


def run_translation(
    config: str,
    source: Sequence[str],
    out: Path,
    *,
    overrides: Overrides,
    encoder: str,
    max_concepts: int | None,
    split: str,
    decoder: str,
    samples: int,
) -> dict[str, Any]:
    load_config(config, overrides)
    with needs_extra("prep"):
        from data_prep.prepare import check_request
        from data_prep.sources import Source
        from data_prep.splits import held_out_split

    data, run = local_path(out) / "data", local_path(out) / "run"
    sources = [Source.parse(spec, default_kind="parallel") for spec in source]
    check_request(sources, data, 2, max_concepts)
    from vmmoe_jax.decoders.base import DecoderRequest, open_decoder
    from vmmoe_jax.inference.encoders import load_encoder
    from vmmoe_jax.inference.stored import holds_model
    from vmmoe_jax.studies.translation import HeldOutPairs, require_parallel, study_translation, training_responses
    from vmmoe_jax.training.run import Run

    for each in sources:
        require_parallel(each)
    loaded = load_encoder(encoder)
    dataset = api.prepare(sources, data, encoder=loaded, max_concepts=max_concepts)
    if holds_model(run) and Run.open(run).snapshot != dataset.snapshot:  # it would resume without the new pairs
        raise UserError(f"{run} began on other sources: choose a new --out")
    pairs, bank = HeldOutPairs(dataset, held_out_split(split)), functools.partial(training_responses, dataset)
    opened = open_decoder(DecoderRequest(decoder, dataset.space, dataset.statistics.typical_norm, lambda: loaded, bank))
    model = api.train(config, dataset, run, overrides=overrides)
    return study_translation(model, pairs, opened, samples=samples) | {"step": model.step, "data": dataset.summary()}
