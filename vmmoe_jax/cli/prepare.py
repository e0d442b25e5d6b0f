"""Turn text into a data set of concept vectors.

The same command again resumes, repairs or updates the data set. Naming a new source adds it.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_prep.errors import UserError, needs_extra
from data_prep.parts import Part
from vmmoe_jax.cli.text import printable, table

if TYPE_CHECKING:
    from data_prep.space import Space

PREVIEW_CONCEPTS = 20  # of each document; --json has them all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="[domain=][kind:]location, such as wiki=dump/ or notes.md")
    add("--out", type=Path, metavar="DATA", help="the data set's folder")
    add("--preview", action="store_true", help="only show how the first documents would be split; needs no --out")
    add(
        "--encoder",
        metavar="NAME_OR_FOLDER",
        help="a sentence-transformers model, or trained slots (default: that of --like or of DATA, else GTR-T5)",
    )
    add("--like", type=Path, metavar="BUNDLE", help="embed in the space of this bundle, run or data set")
    add("--max-tokens", type=int, metavar="N", help="a concept's token budget (default: the encoder's)")
    add("--min-concepts", type=int, default=2, metavar="N", help="leave out shorter documents (default: 2)")
    add("--max-concepts", type=int, metavar="N", help="take at most this many, shared among the sources named")
    add("--part", metavar="I/N", help="do share I of N, counted from 0; afterwards run once without --part")


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.out is None and not args.preview:
        raise UserError("name the data set's folder with --out, or look at the concepts first with --preview")
    from data_prep.prepare import check_request, prepare
    from data_prep.preview import preview

    part = None if args.part is None else Part.parse(args.part)
    with needs_extra("prep"):
        from data_prep.sources import Source
        from data_prep.sources.vectors import VectorSource

        sources = [VectorSource.parse(spec) or Source.parse(spec) for spec in args.sources]
        check_request(sources, args.out, args.min_concepts, args.max_concepts)  # before the slow import and download
        space = _recorded_space(args)
        if not (space or args.encoder) and any(isinstance(source, VectorSource) for source in sources):
            raise UserError("name the encoder that made the vectors, with --encoder or --like")
        from data_prep.encoder import DEFAULT_ENCODER, locate
        from vmmoe_jax.infer.encoding import encoder_for, load_encoder, load_tokenizer

        name, budget = args.encoder or DEFAULT_ENCODER, args.max_tokens
        if args.preview:
            if space:
                name, budget = args.encoder or locate(space), space.max_tokens
            return preview(sources, load_tokenizer(name, max_tokens=budget), min_concepts=args.min_concepts)
        encoder = encoder_for(space, args.encoder) if space else load_encoder(name, max_tokens=budget)
        return prepare(
            sources, args.out, encoder, min_concepts=args.min_concepts, max_concepts=args.max_concepts, part=part
        )


def _recorded_space(args: argparse.Namespace) -> "Space | None":
    """That of --like, or else of the data set, unless the options describe one."""
    from data_prep.manifest import MANIFEST, Manifest

    if args.like:
        from vmmoe_jax.infer.stored import stored_space

        space = stored_space(args.like)
        if args.max_tokens not in (None, space.max_tokens):
            raise UserError(f"{args.like} has a budget of {space.max_tokens} tokens: leave out --max-tokens")
        return space
    if args.out and (args.out / MANIFEST).is_file() and args.encoder is None and args.max_tokens is None:
        return Manifest.read(args.out).space
    return None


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
    recall = f", recall@10 {index['recall_at_10']:.3f}" if "recall_at_10" in index else ""
    blocks = [
        f"{totals}\n"
        f"space: {printable(space['encoder'])}, {space['width']} wide, at most {space['max_tokens']} tokens a concept\n"
        f"index: {index['kind']}{recall}",
        _counts("domain", summary["domains"]),
        _counts("split", summary["splits"]),
        *_left_out(summary),
    ]
    if empty := [name for name, counts in summary["splits"].items() if not counts["documents"]]:
        blocks.append(f"No document fell in {' or '.join(empty)}. Whole documents are held out, so give more of them.")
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
