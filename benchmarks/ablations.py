"""What each part of the model is worth: short runs of several variants and seeds, scored on validation.

The same command again goes on where it stopped. `--part I/N` lets several processes share the work.
"""

import argparse
import dataclasses
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from data_prep.dataset import Dataset
from data_prep.files import write_atomically
from data_prep.splits import Split
from vmmoe_jax.cli import set_up_process
from vmmoe_jax.config import Config, load_config
from vmmoe_jax.evaluation.pool import domain_pool, domain_rng
from vmmoe_jax.evaluation.ranking import ranking
from vmmoe_jax.evaluation.rollouts import Rollouts
from vmmoe_jax.evaluation.summary import expert_figures
from vmmoe_jax.inference.model import Model
from vmmoe_jax.inference.options import Sampling
from vmmoe_jax.model.definition import NetworkDef
from vmmoe_jax.training.loop import train

POSITIONS, ROLLOUTS = 3_000, 32  # of each domain
SHORT = (
    "model.width=128 model.expert_width=64 model.sample_width=256 loss.negatives=256 train.steps=300 "
    "train.learning_rate=4e-3 train.dropout=0.2 train.weight_decay=0.3 train.validate_every=300 "
    "train.validation_batches=1 train.checkpoint_every=150 train.log_every=150 "
    "train.beta1=0.9 loss.pool_offset=2 loss.rerank_stride=1"
)


class Study(NamedTuple):
    shared: str
    reference: str
    variants: dict[str, str]


UNCLUSTERED = "model.clusters=1 loss.clustering=0"
STUDIES = {
    "parts": Study(
        "model.router=xmoe model.sample_head=false model.endings=false",
        "X-MoE with clusters",
        {
            "dense": f"model.experts=1 model.router=softmax {UNCLUSTERED}",
            "plain MoE": f"model.router=softmax {UNCLUSTERED}",
            "X-MoE": UNCLUSTERED,
            "X-MoE with clusters": "",
            "with cluster dropout": "train.expert_dropout=0.25",
            "no diversity loss": "loss.diversity=0",
            "no curriculum": "curriculum.windows=[[64,128,256]] curriculum.switch_at=[]",
            "no position or segment embedding": "model.positions=false model.segments=false",
            "Mamba": "model.mixers=[mamba]",
            "hybrid": "model.mixers=[mamba,attention]",
        },
    ),
    "heads": Study(
        "model.sample_head=false model.endings=false",
        "whole",
        {
            "whole": "",
            "no backbone": "model.layers=0",
            "no reranker": "model.reranker=false",
            "no backbone or reranker": "model.layers=0 model.reranker=false",
            "mean head alone": "model.rank_head=false",
            "mean head alone, on cosine loss": "model.rank_head=false loss.squared=0 loss.cosine=10",
        },
    ),
    "generation": Study(
        "",
        "clean context",
        {
            "clean context": "",
            "context dropout": "train.context_dropout=0.1",
            "context noise": "train.context_noise=0.3",
            "own predictions": "train.own_predictions=0.2",
            "no endings": "model.endings=false",
        },
    ),
}


def active_parameters(config: Config, dataset: Dataset) -> int:
    shape = {"vector_width": dataset.space.width, "domains": len(dataset.domains)}
    return NetworkDef(config, **shape).active_parameters()


def config_of(study: Study, variant: str, seed: int, dataset: Dataset, overrides: list[str]) -> Config:
    """With its experts as wide as makes its active parameters the reference's."""
    own, reference = (
        load_config("cpu", [*f"{SHORT} {study.shared} {study.variants[name]} train.seed={seed}".split(), *overrides])
        for name in (variant, study.reference)
    )
    model, missing = own.model, active_parameters(reference, dataset) - active_parameters(own, dataset)
    wider = round(missing / (3 * model.width * model.layers * model.active_experts)) if model.layers else 0
    return dataclasses.replace(own, model=dataclasses.replace(model, expert_width=model.expert_width + wider))


def measure(model: Model, dataset: Dataset) -> dict[str, Any]:
    mrr, usages, raw = {}, [], []
    for domain in dataset.domains:
        pool = domain_pool(dataset, Split.VALIDATION, domain, 0)
        rows = np.sort(domain_rng(0, domain, "ablation").permutation(pool.positions)[:POSITIONS])
        roles = pool.by_document(pool.roles)
        reading = model.read_documents(pool.by_document(pool.vectors), domain=domain, roles=roles)
        mrr[domain] = ranking(
            pool, rows, reading.queries[rows], model.scorer(pool.candidates, shortlist=True), who="it"
        )["mrr"].mean()
        usages.append(reading.expert_usage)
        if model.config.sample_head:
            training = domain_pool(dataset, Split.TRAIN, domain, 0)
            rollouts = Rollouts(pool, training, ROLLOUTS, domain_rng(0, domain, "rollouts"))
            raw.append(rollouts.measure(*rollouts.made("raw", model, domain, Sampling(), lambda vectors: vectors)))
    return {"mrr": mrr, "experts": expert_figures(usages, model.config.cluster_of_expert), "raw": raw}


def differences(scores: np.ndarray, reference: int) -> list[str]:
    """Each variant's (row's) mean against the reference's. Runs of one seed (column) see the same batches, so noise is
    what neither variant nor seed explains, pooled over all variants."""
    variants, seeds = scores.shape
    gaps, freedom = scores.mean(1) - scores[reference].mean(), (variants - 1) * (seeds - 1)
    noise = scores - scores.mean(1, keepdims=True) - scores.mean(0) + scores.mean()
    margin = scipy.stats.t.ppf(0.975, freedom) * np.sqrt((noise**2).sum() / freedom * 2 / seeds)
    words = [f"{gap:+.4f} ± {margin:.4f}{'' if abs(gap) > margin else ', inside the noise'}" for gap in gaps]
    return [*words[:reference], "reference", *words[reference + 1 :]]


def table(study: Study, results: list[list[dict[str, Any]]]) -> str:
    """In Markdown. `results` is by variant, then by seed."""

    def across(figure: Callable[[dict[str, Any]], float]) -> np.ndarray:
        return np.array([[figure(result) for result in seeds] for seeds in results])

    def means(figure: Callable[[dict[str, Any]], float], form: str) -> list[str]:
        return [format(value, form) for value in across(figure).mean(1)]

    def rolled(key: str) -> Callable[[dict[str, Any]], float]:
        return lambda result: np.mean([np.median(line[key]) for line in result["raw"]])

    first, reference = results[0][0], list(study.variants).index(study.reference)
    columns = {"variant": list(study.variants), "active": means(lambda result: result["active"] / 1e6, ".3f")}
    if first["raw"]:
        columns |= {"loops": means(rolled("loop_rate"), ".1%"), "step cosine": means(rolled("step_cosine"), ".2f")}
        columns["topic cosine"] = means(rolled("topic_cosine"), ".3f")
        columns["its difference"] = differences(across(rolled("topic_cosine")), reference)
    else:
        columns |= {name: means(lambda result, name=name: result["mrr"][name], ".3f") for name in first["mrr"]}
    if not first["raw"] and all(result["experts"] for seeds in results for result in seeds):
        columns["dead"] = means(lambda result: result["experts"]["dead"], ".1f")
        for group in ("cluster", "expert"):
            key = f"domain_{group}_information"
            columns[f"MI by {group}"] = means(lambda result, key=key: result["experts"][key], ".2f")
    mrr = across(lambda result: np.mean(list(result["mrr"].values())))
    columns |= {"mean MRR": [f"{value:.4f}" for value in mrr.mean(1)], "difference": differences(mrr, reference)}
    rows = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="for every variant")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs and the table")
    parser.add_argument("--seeds", type=int, choices=range(2, 11), default=3, metavar="N")
    parser.add_argument("--part", metavar="I/N", default="0/1")
    args = parser.parse_intermixed_args()
    set_up_process("train")
    study, dataset, (part, parts) = STUDIES[args.study], Dataset(args.data), map(int, args.part.split("/"))

    steps = load_config("cpu", [*SHORT.split(), *args.overrides]).train.steps
    if not all(domain_pool(dataset, Split.VALIDATION, domain, 0) for domain in dataset.domains):
        parser.error(f"a domain of {args.data} has too little validation text")

    def result_file(variant: str, seed: int) -> Path:
        return args.out / args.study / f"{variant.replace(' ', '-')}-{seed}" / f"scores-{steps}.json"

    jobs = [(variant, seed) for seed in range(args.seeds) for variant in study.variants]
    for variant, seed in jobs[part::parts]:
        logging.getLogger("vmmoe_jax").info("\n%s, seed %d", variant, seed)
        config, file = config_of(study, variant, seed, dataset, args.overrides), result_file(variant, seed)
        train(config, dataset, file.parent)  # quick for a finished run, and refuses one with other settings
        if not file.exists():
            result = measure(Model(file.parent), dataset) | {"active": active_parameters(config, dataset)}
            write_atomically(file, json.dumps(result).encode())
    if all(result_file(*job).exists() for job in jobs):
        files = [[result_file(variant, seed) for seed in range(args.seeds)] for variant in study.variants]
        text = table(study, [[json.loads(file.read_bytes()) for file in seeds] for seeds in files])
        write_atomically(args.out / f"{args.study}.md", text.encode())
        print(text)


if __name__ == "__main__":
    main()
