"""The tables and sentences that the terminal and the report share. Light enough for `--help` to import."""

from collections.abc import Iterator
from typing import Any, NamedTuple

COLUMNS = {
    "cosine": "cosine",
    "margin": "margin",
    "recall_at_1": "R@1",
    "recall_at_5": "R@5",
    "recall_at_10": "R@10",
    "mrr": "MRR",
}
TEXT_COLUMNS = {
    "bleu": ("BLEU", 1),
    "rouge_l": ("ROUGE-L", 1),
    "cosine": ("cosine", 3),
    "round_trip_cosine": ("cosine-r", 3),
    "l2": ("L2", 3),
    "round_trip_l2": ("L2-r", 3),
    "contrastive_accuracy": ("contrast", 3),
    "paraphrasing": ("paraphrase", 2),
}
JUDGE_COLUMNS = {
    "coherence": ("coherence", 2),
    "domain_fidelity": ("domain fidelity", 2),
    "reasoning": ("reasoning", 2),
}
BASELINES = {"mean": "mean", "copy_last": "copy last", "ema": "EMA", "ridge": "ridge"}
YARDSTICKS = {
    "ceiling": "true vector (ceiling)",
    "floor": "previous text (floor)",
    "truth": "true text",
    "shuffled": "shuffled text",
}
VERDICTS = {"beats": "beats", "not_distinguishable": "is not distinguishable from", "does_not_beat": "is worse than"}
MODES = {"teacher_forced": "teacher-forced", "quantised": "quantised", "raw": "raw"}
_CONTROLS = {"forward_only": "forward only", "interpolation": "interpolation", "markov_bridge": "Markov bridge"}


def sections_of(result: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    sections = list(result["domains"].items())
    return [*sections, ("all domains", result)] if len(sections) > 1 else sections


def baseline_rows(section: dict[str, Any]) -> Iterator[tuple[str, dict[str, float]]]:
    for name, values in section["baselines"].items():
        yield BASELINES.get(name, name), values
    if any(len(names) > 1 for names in section["best_baseline_names"].values()):
        yield "each domain's best", section["best_baseline"]


def difference(comparison: dict[str, Any]) -> str:
    return f"{comparison['difference']:+.3f}{'*' if comparison['verdict'] in ('beats', 'does_not_beat') else ' '}"


def verdict(section: dict[str, Any], name: str) -> str:
    """How the model stands, as a sentence that lacks its subject."""
    mrr = section["runs"][name]["against_best"]["mrr"]
    names = (BASELINES.get(best, best) for best in section["best_baseline_names"]["mrr"])
    best = f"the best baseline ({', '.join(names)})"
    figure = f"MRR {mrr['difference']:+.3f}"
    if mrr["interval"] is None:
        standing = "is ahead of" if mrr["difference"] > 0 else "is behind" if mrr["difference"] else "is level with"
        return f"{standing} {best}: {figure}, on too few documents for an interval."
    low, high = mrr["interval"]
    return f"{VERDICTS[mrr['verdict']]} {best}: {figure} [{low:+.3f}, {high:+.3f}]."


def system_rows(scores: dict[str, Any], columns: dict[str, tuple[str, int]]) -> list[list[str]]:
    """The models, then what they are measured against."""
    rows = [*scores["models"].items(), *((label, scores[key]) for key, label in YARDSTICKS.items() if key in scores)]
    return [
        [label, *("-" if row[key] is None else f"{row[key]:.{digits}f}" for key, (_, digits) in columns.items())]
        for label, row in rows
    ]


def text_note(result: dict[str, Any]) -> str:
    how = "retrieved from training text" if result["retrieved"] else f"decoded by {result['decoder']}"
    return (
        f"{result['text']['positions']:,} positions, {how}. -r is after decoding and encoding again. "
        "Lower L2 is better, and a paraphrase ratio above 1 means repeating the context."
    )


def judge_note(judge: dict[str, Any]) -> str:
    note = f"{judge['name']} rated {judge['positions']:,} positions from 1 to 5. "
    if judge["unparsed"]:
        note += f"{judge['unparsed']:,} of {judge['ratings']:,} ratings were unreadable, and are left out. "
    if judge["auc_interval"] is None:
        figure = "" if judge["auc"] is None else f" (AUC {judge['auc']:.2f})"
        return f"{note}That is too few to know whether it tells true text from shuffled text{figure}."
    low, high = judge["auc_interval"]
    figure = f"true text from shuffled text: AUC {judge['auc']:.2f} [{low:.2f}, {high:.2f}]."
    return f"{note}It tells {figure}" if judge["tells_apart"] else f"{note}It cannot tell {figure} Do not rely on it."


def expert_cells(experts: dict[str, Any] | None) -> dict[str, str]:
    """By heading. A model of no layers has none, and older saved vectors lack the last three."""
    forms = {
        "entropy": "{entropy:.2f} of {max_entropy:.2f}",
        "busiest": "{busiest:.0%}",
        "dead": "{dead}",
        "MI by cluster": "{domain_cluster_information:.3f} of {max_information:.2f}",
        "MI by expert": "{domain_expert_information:.3f} of {max_expert_information:.2f}",
    }
    figures, cells = experts | {"busiest": max(map(max, experts["load"]))} if experts else {}, {}
    for heading, form in forms.items():
        try:
            cells[heading] = form.format_map(figures)
        except KeyError:
            cells[heading] = "-"
    return cells


def in_training(section: dict[str, Any]) -> str:
    return "unknown" if (share := section["targets_in_training"]) is None else f"{share:.1%}"


def protocol_notes(result: dict[str, Any]) -> Iterator[str]:
    """What was left out, borrowed, unknown or cut short. Older saved vectors have only the first."""
    for domain, reason in result["left_out"].items():
        if isinstance(reason, str):
            yield f"{domain} is left out: it has {reason}."
    for domain, section in result["domains"].items():
        if (others := section.get("fitted_on", [domain])) != [domain]:
            yield f"{domain} has no training documents, so its baselines are fitted on {', '.join(others)}."
    overlap = result.get("overlap", {})
    if count := overlap.get("known_documents"):
        yield f"{count:,} held-out {'document is' if count == 1 else 'documents are'} left out as trained on."
    if names := overlap.get("unknown_for"):
        yield (
            f"The overlap with the training data of {', '.join(names)} is unknown, so these figures may include text "
            "that was trained on. Give that data with --train-data, or evaluate the run."
        )
    if sizes := sorted(set(filter(None, result.get("shortlist", {}).values()))):
        yield f"Ranks come from reranking each position's shortlist of {' or '.join(map(str, sizes))} candidates."


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]  # each starts with its label
    note: str


def generation_tables(generation: dict[str, Any]) -> list[Table]:
    tables = _closed_loop(generation), _one_step(generation), _middles(generation)
    return [table for table in tables if table.rows]


def _parts(generation: dict[str, Any], part: str) -> Iterator[tuple[str, Any]]:
    for domain, section in generation["domains"].items():
        for name, figures in section["models"].items():
            if part in figures:
                yield f"{domain}, {name}" if len(section["models"]) > 1 else domain, figures[part]


def _closed_loop(generation: dict[str, Any]) -> Table:
    lines: list[tuple[str, dict[str, Any]]] = []
    for domain, section in generation["domains"].items():
        lines.append((f"{domain}: {section['rollouts']} real", section["real"]))
        for name, figures in section["models"].items():
            who = f"{name}, " if len(section["models"]) > 1 else ""
            for head, modes in figures["closed_loop"].items():
                lines += [(f"  {who}{head}, {MODES[mode]}", line) for mode, line in modes.items()]
    judged = any(line["coherence"] is not None for _, line in lines)

    def row(label: str, line: dict[str, Any]) -> list[str]:
        shares = [_figure(line[key], ".0%") for key in ("loop_rate", "distinct_share", "nearer_own_opening")]
        spreads = ["{1:.2f} ({0:.2f}-{2:.2f})".format(*line[key]) for key in ("step_cosine", "nearest_distance")]
        return [label, *shares, f"{line['topic_cosine']:.2f}", *spreads, *[_figure(line["coherence"], ".2f")] * judged]

    headings = [
        "loops",
        "distinct",
        "own topic",
        "topic cos",
        "step cosine",
        "to nearest real",
        *["coherence"] * judged,
    ]
    how = "decoded and encoded again" if generation["decoded"] else "snapped to training concepts"
    note = (
        f"Good is near the real line. Brackets hold the 10th to 90th percentiles. Quantised outputs are {how}. "
        "For loops and distinct, the other lines are snapped to training concepts too."
    )
    return Table("32 steps on", headings, [row(*line) for line in lines], note)


def _one_step(generation: dict[str, Any]) -> Table:
    rows = [
        [f"{label}, {head.replace('_', ' ')}", *(f"{value:.3f}" for value in figures[head].values())]
        for label, figures in _parts(generation, "one_step")
        for head in ("sample", "mean_with_noise", "mean", "unstretched_mean", "real")
        if head in figures
    ]
    note = "A lower energy score is better. The other two are cosines, after quantising."
    return Table("one step on", ["energy score", "round trip to itself", "to the truth"], rows, note)


def _middles(generation: dict[str, Any]) -> Table:
    rows = [
        [
            label,
            str(figures["opening"]),
            f"{figures['spans']:,}",
            f"{figures['mrr']['with_ending']:.3f}",
            *(f"{figures['mrr'][name]:.3f} {difference(figures['against'][name])}" for name in _CONTROLS),
        ]
        for label, openings in _parts(generation, "middles")
        for figures in openings
    ]
    note = "MRR of 4 hidden concepts between a given opening and ending. Beside each baseline is the model's lead."
    return Table("to an ending", ["opening", "spans", "with ending", *_CONTROLS.values()], rows, note)


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
