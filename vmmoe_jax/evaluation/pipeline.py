"""An evaluation's stages: ranking, rollouts and then, here or on another machine, decoding, the judge, the report."""

import functools
import importlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.dataset import Dataset
from data_prep.errors import UserError
from data_prep.files import local_path
from data_prep.space import Space
from data_prep.splits import held_out_split
from vmmoe_jax.allocator import keep_freed_memory
from vmmoe_jax.decoders.base import NEAREST, DecoderRequest, open_decoder
from vmmoe_jax.decoders.nearest import Bank, DatasetBank
from vmmoe_jax.decoders.options import DecodeOptions
from vmmoe_jax.evaluation.generation import GenerationEvaluator
from vmmoe_jax.evaluation.handoff import Handoff, require_handoff_place, space_saved_with
from vmmoe_jax.evaluation.held_out import HeldOut, training_data
from vmmoe_jax.evaluation.judge import judge_for, judge_scores, mean_ratings, ratings_of
from vmmoe_jax.evaluation.report.charts import CURVES, curve
from vmmoe_jax.evaluation.report.page import require_report_place, write_report
from vmmoe_jax.evaluation.summary import rank_and_sample
from vmmoe_jax.evaluation.text_scores import by_decoding, by_retrieval, decode_sample, text_scores
from vmmoe_jax.evaluation.vector_files import read_vectors, require_plausible, require_raw
from vmmoe_jax.inference.encoders import encoder_for
from vmmoe_jax.inference.model import Model
from vmmoe_jax.inference.options import Sampling
from vmmoe_jax.inference.stored import holds_model, named, stored_bank, stored_centre, stored_space
from vmmoe_jax.settings import grouped
from vmmoe_jax.training.run import Run

MAX_ROLLOUTS = 1024


@dataclass(frozen=True)
class TextOptions:
    decoder: str | Path | None = None
    encoder: str | Path | None = None  # where the vectors' encoder is, if it is a local one
    judge: str | None = None
    judge_url: str | None = None
    judge_samples: int = 50
    report: str | Path | None = None

    def __post_init__(self) -> None:
        if self.report:
            require_report_place(local_path(self.report))

    def request(self, space: Space, norm: float, bank: Callable[[], Bank], options: DecodeOptions) -> DecoderRequest:
        encoder = functools.cache(lambda: encoder_for(space, None if self.encoder is None else str(self.encoder)))
        return DecoderRequest(str(self.decoder or NEAREST), space, norm, encoder, functools.cache(bank), options)


def evaluate(
    models: Any,
    dataset: Dataset,
    *,
    split: str = "validation",
    train_data: Dataset | None = None,
    samples: int = 256,
    rollouts: int = 32,
    save_vectors: str | Path | None = None,
    **options: Any,
) -> dict[str, Any]:
    sampling, text, decode_options = grouped(options, Sampling, TextOptions, DecodeOptions)
    given, chosen = _by_name(models), held_out_split(split)
    if not 0 <= rollouts <= MAX_ROLLOUTS:
        raise UserError(f"--rollouts is a number from 0 to {MAX_ROLLOUTS:,}, not {rollouts}")
    if min(samples, text.judge_samples) < 1:
        raise UserError(f"samples and judge_samples are numbers from 1, not {samples} and {text.judge_samples}")
    if folder := save_vectors and local_path(save_vectors):
        require_handoff_place(folder)
    if text.decoder or text.judge or folder:
        dataset.require_text("scoring decoded predictions")
    keep_freed_memory()
    loaded = {name: model if isinstance(model, Model) else Model(local_path(model)) for name, model in given.items()}
    training, stages = train_data or training_data(next(iter(loaded.values())), dataset), None
    if text.decoder or text.judge or text.judge_url or text.report:
        bank = functools.partial(DatasetBank, training, training_only=True)
        stages = TextStages(text, text.request(dataset.space, training.statistics.typical_norm, bank, decode_options))

    held_out = HeldOut.of(loaded, dataset, chosen, training)
    decoder = stages.round_trip if stages and not stages.retrieved else None
    evaluator = GenerationEvaluator(held_out, rollouts, sampling, decoder, stages.judge if stages else None)
    at_once = rollouts and not (decoder or evaluator.judge)  # those are too slow to wait for, should ranking fail
    with evaluator.started(loaded) if at_once else nullcontext() as generation:
        result, sample = rank_and_sample(loaded, held_out, samples=samples if stages or folder else 0)
        if rollouts:
            judged = replace(evaluator, judge_samples=max(text.judge_samples // len(result["domains"]), 1))
            with failure_noted(result):
                result["generation"] = generation() if generation else judged.run(loaded)
    if not (stages or folder):
        return result

    logs = {name: model.stored.history() if isinstance(model.stored, Run) else [] for name, model in loaded.items()}
    handoff = Handoff(result, sample, {name: {key: curve(log, key) for key in CURVES} for name, log in logs.items()})
    if folder:
        with failure_noted(result):
            handoff.save(folder)
            result["saved_vectors"] = str(folder)
    return stages.run(handoff) if stages else result


def _by_name(models: Any) -> Mapping[str, Any]:
    if isinstance(models, Mapping) and models:
        return {str(name): model for name, model in models.items()}
    listed = models if isinstance(models, Sequence | Mapping) and not isinstance(models, str) else [models]
    by_folder = {each.stored.folder if isinstance(each, Model) else local_path(each): each for each in listed}
    if not by_folder or len({(e.stored.folder, e.step) for e in listed if isinstance(e, Model)}) > len(by_folder):
        raise UserError("give at least one model, and those from one folder in a dictionary by name")
    return {name: by_folder[folder] for name, folder in named(list(by_folder)).items()}


def decode_folder(folder: Path, like: Path | None, data: Path | None, **options: Any) -> dict[str, Any]:
    """The stages after `evaluate --save-vectors`."""
    text, decode_options = grouped({"decoder": NEAREST} | options, TextOptions, DecodeOptions)
    handoff = Handoff.open(folder)
    sample, bank = handoff.sample, functools.partial(stored_bank, data or like, training_only=True)
    for other in filter(None, (like, data)):
        sample.space.require_same(stored_space(other), ours=str(folder), theirs=str(other))
    result = TextStages(text, text.request(sample.space, sample.typical_norm, bank, decode_options)).run(handoff)
    return result | {"sentences": [shown["models"][sample.models[0]] for shown in result.get("samples", [])]}


def decode_file(file: Path, like: Path | None, data: Path | None, **options: Any) -> dict[str, Any]:
    text, decode_options = grouped(options, TextOptions, DecodeOptions)
    if text.judge or text.judge_url or text.report:
        raise UserError("a judge and a report need the true texts: give a folder from `evaluate --save-vectors`")
    if not (like := like or data):
        raise UserError("a .npy file does not say which space its vectors are in: add --like DATA_OR_BUNDLE")
    space, data = stored_space(like), data or like
    space.require_same(stored_space(data), ours=str(like), theirs=str(data))
    if saved := space_saved_with(file):
        saved.require_same(space, ours=str(file), theirs=str(like))
    vectors, (mean, typical_norm) = read_vectors(file, space), stored_centre(like)
    if not saved and not space.normalized:
        require_raw(vectors, mean / typical_norm, ours=str(file), theirs=str(like))
    if not saved and not holds_model(data):
        require_plausible(vectors, Dataset(data), ours=str(file))
    request = text.request(space, typical_norm, lambda: stored_bank(data, training_only=False), decode_options)
    return {"sentences": open_decoder(request).decode(vectors), "retrieved": request.name == NEAREST}


class TextStages:
    """Made before the slow work, so that what can be refused early is."""

    def __init__(self, options: TextOptions, request: DecoderRequest) -> None:
        self.judge, self.judge_samples = judge_for(options.judge, options.judge_url), options.judge_samples
        self.decoder = Path(os.path.normpath(Path(request.name).absolute())).name  # fit to publish: no path
        self.retrieved, decode = request.name == NEAREST, open_decoder(request).decode
        self.round_trip = by_retrieval(request.bank()) if self.retrieved else by_decoding(decode, request.encoder())
        self.report = local_path(options.report) if options.report else None
        self.scored = bool(options.decoder or options.judge)  # a report alone only quotes texts, and needs no extra
        if self.scored:
            importlib.import_module("vmmoe_jax.decoders.overlap")  # names the extra if it is missing

    def run(self, handoff: Handoff) -> dict[str, Any]:
        """The evaluation and what this adds. If a stage fails, `error` says why, and the earlier ones are kept."""
        result = handoff.evaluation | {"decoder": self.decoder, "retrieved": self.retrieved}
        with failure_noted(result):
            self._add_text(result, handoff)
        if self.report:
            with failure_noted(result):
                write_report(self.report, result, handoff.sample.space, handoff.curves)
                result["report"] = str(self.report)
        return result

    def _add_text(self, result: dict[str, Any], handoff: Handoff) -> None:
        sample = handoff.sample
        decoded = decode_sample(sample, self.round_trip)
        result["samples"] = [
            {"domain": position.domain, "context": position.context, "truth": position.reference}
            | sample.by_system(texts)
            for position, *texts in zip(sample.positions, *decoded.texts, strict=True)
        ]
        if self.scored:
            result["text"] = text_scores(sample, decoded)
        if not self.judge:
            return
        judge, rated = self.judge(), []
        with failure_noted(result):
            for shown, ratings in zip(
                result["samples"], ratings_of(judge, sample, decoded, self.judge_samples), strict=False
            ):
                shown["ratings"] = mean_ratings(sample, ratings[None])
                rated.append(ratings)
        if rated:
            result["judge"] = {"name": judge.name} | judge_scores(sample, np.stack(rated))
            if np.isnan(np.stack(rated)).all():
                raise UserError(
                    f"the judge {judge.name} never gave a rating from 1 to 5: try an instruction-tuned model"
                )


@contextmanager
def failure_noted(result: dict[str, Any]) -> Iterator[None]:
    """Turns a failure into the result's `error`, so that the figures already in it are not lost."""
    try:
        yield
    except (UserError, OSError) as error:
        result["error"] = f"{result['error']}; and {error}" if "error" in result else str(error)
