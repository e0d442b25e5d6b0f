"""Turn text into a data set of concept vectors.

The same command again resumes, repairs or updates the data set. Naming a new source adds it.
"""

import argparse
from pathlib import Path
from typing import Any

from vmmoe_jax import api
from vmmoe_jax.cli.text import printable, table

PREVIEW_CONCEPTS = 20  # of each document; --json has them all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="[domain=][kind:]location[,as=SPLIT], such as wiki=dump/")
    add("--out", type=Path, metavar="DATA", help="the data set's folder")
    add("--preview", action="store_true", help="only show how the first documents would be split; needs no --out")
    add(
        "--encoder",
        metavar="NAME_OR_FOLDER",
        help="a sentence-transformers model, or trained slots (default: that of --like or of DATA, else GTR-T5)",
    )
    add("--like", type=Path, metavar="BUNDLE", help="embed in the space of this bundle, run or data set")
    add("--max-tokens", type=int, metavar="N", help="a concept's token budget (default: the encoder's)")
    add("--prefix", default="", metavar="TEXT", help="what the encoder wants before each text, such as 'query: '")
    add("--min-concepts", type=int, default=2, metavar="N", help="leave out shorter documents (default: 2)")
    add("--max-concepts", type=int, metavar="N", help="take at most this many, shared among the sources named")
    add("--workers", type=int, metavar="N", help="processes that embed (default: one for each visible GPU)")
    add("--part", metavar="I/N", help="do share I of N, counted from 0; afterwards run once without --part")


def run(sources: list[str], **options: Any) -> dict[str, Any]:
    from data_prep.sources import sources_of

    # One by one, so that no mistyped path is taken for a text.
    return api.embed([source for spec in sources for source in sources_of(spec)], **options)


def render(summary: dict[str, Any]) -> str:
    if "preview" in summary:
        heading = f"{printable(summary['encoder'])}, at most {summary['max_tokens']} tokens a concept"
        return "\n\n".join([heading, *map(_document, summary["preview"]), *_left_out(summary)])
    totals = f"{summary['concepts']:,} concepts in {summary['documents']:,} documents"
    if "part" in summary:
        missing = len(summary["missing_parts"])
        when = f"When the other parts are done ({missing} to go)" if missing else "All parts are done. Now"
        return f"Part {summary['part']}: {totals}\n{when} run the same command without --part."
    space, index = summary["space"], summary["index"]
    state = "" if index["kind"] == "exact" else ", to be built by the first search"
    if "recall_at_10" in index:
        state = f", recall@10 {index['recall_at_10']:.3f}"
    blocks = [
        f"{totals}\n"
        f"space: {printable(space['encoder'])}, {space['width']} wide, at most {space['max_tokens']} tokens a concept\n"
        f"index: {index['kind']}{state}",
        _counts("domain", summary["domains"]),
        _counts("split", summary["splits"]),
        *_left_out(summary),
    ]
    if empty := [name for name, counts in summary["splits"].items() if not counts["documents"]]:
        advice = "" if summary["given"] else " Whole documents are held out, so give more of them."
        blocks.append(f"No document is in {' or '.join(empty)}.{advice}")
    return "\n\n".join(blocks)


def _counts(title: str, groups: dict[str, dict[str, Any]]) -> str:
    columns = {
        "documents": ("documents", ","),
        "concepts": ("concepts", ","),
        "unknown_token_share": ("unknown tokens", ".2%"),
        "without_text": ("without text", ","),
    }
    known = {key: column for key, column in columns.items() if any(key in group for group in groups.values())}
    rows = [
        [printable(name), *(format(group[key], form) if key in group else "-" for key, (_, form) in known.items())]
        for name, group in groups.items()
    ]
    return table([title, *(heading for heading, _ in known.values())], rows)


def _left_out(summary: dict[str, Any]) -> list[str]:
    rows = [[printable(why), f"{n:,}"] for why, n in summary["left_out"].items()]
    return [table(["left out", "count"], rows)] if rows else []


def _document(document: dict[str, Any]) -> str:
    concepts = document["concepts"]
    fate = f" (left out: {document['left_out']})" if document["left_out"] else ""
    lines = [printable(f"{document['domain']}: {document['origin']}{fate}"), "  role      tokens  text"]
    lines += [f"  {c['role']:<10}{c['tokens'] or '-':>6}  {printable(c['text'])}" for c in concepts[:PREVIEW_CONCEPTS]]
    if len(concepts) > PREVIEW_CONCEPTS:
        lines.append(f"  and {len(concepts) - PREVIEW_CONCEPTS:,} more")
    return "\n".join(lines)
