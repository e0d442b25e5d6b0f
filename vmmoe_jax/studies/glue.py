"""GLUE by probing: the same linear probe on each model's hidden states, and on the encoder's frozen vectors."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from tqdm import tqdm

from data_prep.concepts import split_text
from data_prep.document import Role
from data_prep.errors import UserError, needs_extra
from data_prep.space import Encoder
from data_prep.tasks.glue import TASKS, Example, Splits, Task, read_tasks
from vmmoe_jax import api
from vmmoe_jax.evaluation.pool import domain_rng
from vmmoe_jax.evaluation.ranking import require_finite
from vmmoe_jax.inference.model import Model, Vectors
from vmmoe_jax.inference.stored import named
from vmmoe_jax.studies.probe import HELD_OUT, Sides, fit_probe

with needs_extra("prep"):
    from scipy.stats import pearsonr, spearmanr
    from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef

LEAST_EXAMPLES = 2 * HELD_OUT
ROLES = {1: [Role.CONTEXT], 2: [Role.PROMPT, Role.RESPONSE]}  # by an example's number of texts
_TEXTS_AT_ONCE, _EXAMPLES_AT_ONCE = 1_024, 16_384

Metric = Callable[[np.ndarray, np.ndarray], float]


def _unless_constant(correlation: Metric) -> Metric:
    return lambda labels, guesses: correlation(labels, guesses) if np.ptp(labels) and np.ptp(guesses) else 0.0


METRICS: dict[str, Metric] = {
    "accuracy": accuracy_score,
    "f1": lambda labels, guesses: f1_score(labels, guesses, zero_division=0),
    "matthews": _unless_constant(matthews_corrcoef),
    "pearson": _unless_constant(lambda labels, guesses: pearsonr(labels, guesses).statistic),
    "spearman": _unless_constant(lambda labels, guesses: spearmanr(labels, guesses).statistic),
}


def run(
    models: list[Path], glue: str, *, tasks: str | None, max_train: int | None, encoder: str | None
) -> dict[str, Any]:
    data, absent = read_tasks(glue, tasks.split(",") if tasks else None)
    loaded = {name: api.load(path, encoder=encoder) for name, path in named(models).items()}
    return study_glue(loaded, data, max_train=max_train) | {"absent": absent}


def study_glue(models: Mapping[str, Model], data: Mapping[str, Splits], *, max_train: int | None) -> dict[str, Any]:
    (first_name, first), *others = models.items()
    for name, model in others:
        first.space.require_same(model.space, ours=first_name, theirs=name)
    for key, splits in data.items():
        if (count := len(splits.train[:max_train])) < LEAST_EXAMPLES:
            raise UserError(f"{TASKS[key].name} needs at least {LEAST_EXAMPLES} training examples, not {count}")
    tasks = {TASKS[key].name: _task(models, first.encoder, TASKS[key], data[key], max_train) for key in data}
    average: dict[str, Any] = {
        baseline: fmean(task[baseline]["score"] for task in tasks.values()) for baseline in ("constant", "vectors")
    }
    average["models"] = {name: fmean(task["models"][name]["score"] for task in tasks.values()) for name in models}
    return {"tasks": tasks, "average": average}


def _task(
    models: Mapping[str, Model], encoder: Encoder, task: Task, splits: Splits, max_train: int | None
) -> dict[str, Any]:
    order = domain_rng(0, task.name, "train").permutation(len(splits.train))[:max_train]
    examples = [*(splits.train[index] for index in order), *splits.dev]
    train, dev = np.split(np.array([example.label for example in examples], float), [len(order)])

    def scores(guesses: np.ndarray) -> dict[str, float]:
        names = dict.fromkeys(["accuracy" if task.classes else "pearson", task.metric])
        values = {name: float(METRICS[name](dev, guesses)) for name in names}
        return values | {"score": values[task.metric]}

    def probed(sides: Sides) -> dict[str, float]:
        probe = fit_probe(sides[: len(train)], train, len(task.classes), METRICS[task.metric])
        return scores(probe(sides[len(train) :])) | {"penalty": probe.penalty}

    concepts = _embed([text for example in examples for text in example.texts], encoder, task.name)
    commonest = np.bincount(train.astype(int)).argmax()
    return {
        "metric": task.metric,
        "train": len(train),
        "dev": len(dev),
        "unlabelled": splits.unlabelled,
        "constant": scores(np.full(len(dev), commonest)),
        "vectors": probed(np.array([[concepts[text].mean(0) for text in example.texts] for example in examples])),
        "models": {name: probed(_hidden_states(model, examples, concepts)) for name, model in models.items()},
    }


def _embed(texts: Sequence[str], encoder: Encoder, title: str) -> dict[str, Vectors]:
    """Each distinct text's concepts: one, unless it is over the budget."""
    distinct = sorted(set(texts), key=lambda text: (len(text), text))  # so that batches need little padding
    concepts: dict[str, Vectors] = {}
    with tqdm(total=len(distinct), desc=title, unit=" texts", delay=2) as bar:
        for start in range(0, len(distinct), _TEXTS_AT_ONCE):
            some = distinct[start : start + _TEXTS_AT_ONCE]
            fits = encoder.count_tokens(some) <= encoder.space.max_tokens
            pieces = [[text] if fit else split_text(text, encoder) for text, fit in zip(some, fits, strict=True)]
            vectors = encoder.encode([piece for own in pieces for piece in own])
            concepts |= dict(zip(some, np.split(vectors, np.cumsum([len(own) for own in pieces])[:-1]), strict=True))
            bar.update(len(some))
    return concepts


def _hidden_states(model: Model, examples: Sequence[Example], concepts: Mapping[str, Vectors]) -> Sides:
    """An example is one document, so its second text is read after its first. A text's states are averaged."""
    parts = []
    for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
        some = [[concepts[text] for text in example.texts] for example in examples[start : start + _EXAMPLES_AT_ONCE]]
        lengths = np.array([[len(side) for side in sides] for sides in some])
        roles = [np.repeat(np.array(ROLES[len(own)], np.uint8), own) for own in lengths]
        documents = [np.concatenate(sides) for sides in some]
        hidden = model.read_documents(documents, roles=roles, keep=("hidden",)).details["hidden"]
        require_finite(hidden, "a model has a hidden state")
        sums = np.add.reduceat(hidden.astype(np.float32), lengths.cumsum() - lengths.ravel())
        parts.append(sums.reshape(*lengths.shape, -1) / lengths[..., None].astype(np.float32))
    return np.concatenate(parts)
