"""VMMoE's decoder against vec2text's own `invert_embeddings`, on the same random stand-in, in turns.

python -m benchmarks.decode [VECTORS] [REPEATS]
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import race
from data_prep.encoder import load_encoder
from tests.stand_ins import WORDS, build_gtr
from tests.vec2text_stand_ins import build_family, build_t5
from vmmoe_jax.cli.text import table
from vmmoe_jax.decoders.gtr import GtrDecoder
from vmmoe_jax.decoders.networks import best_device, vec2text
from vmmoe_jax.decoders.options import DecodeOptions, Pair

SETTINGS = ((0, 1), (4, 1), (2, 2))  # rounds and beam


def _race(
    decoder: GtrDecoder, reference: object, vectors: np.ndarray, options: DecodeOptions, repeats: int
) -> tuple[float, float]:
    tensor, beam = torch.tensor(vectors, device=best_device()), options.beam if options.beam > 1 else 0
    contenders = {
        "vec2text": lambda _: vec2text.invert_embeddings(tensor, reference, options.rounds or None, beam),
        "VMMoE": lambda _: decoder.decode(vectors),
    }
    seconds = race(contenders, rounds=repeats, warm_up=1)
    return seconds["vec2text"], seconds["VMMoE"]


def compare(folder: Path, count: int = 16, repeats: int = 5) -> str:
    gtr = build_gtr(folder / "gtr", width=768)
    family = build_family(folder / "jxm", "jxm", gtr=gtr, t5=build_t5(folder / "t5"))
    encoder, reference = load_encoder(str(gtr)), family.reference()
    vectors = encoder.encode([" ".join(random.Random(seed).sample(WORDS.split(), 8)) for seed in range(count)])
    pair, norm = Pair(family.folder / "inverter", family.folder / "corrector"), np.linalg.norm(vectors, axis=1).mean()
    rows = []
    for rounds, beam in SETTINGS:
        options = DecodeOptions(rounds, beam, batch_size=count * beam**2)
        decoder = GtrDecoder(pair, space=encoder.space, typical_norm=norm, encoder=lambda: encoder, options=options)
        slow, fast = _race(decoder, reference, vectors, options, repeats)
        rows.append([str(rounds), str(beam), f"{slow:.2f}", f"{fast:.2f}", f"{slow / fast:.2f}x"])
    return table(["rounds", "beam", "vec2text (s)", "VMMoE (s)", "speed"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(compare(Path(scratch), *map(int, sys.argv[1:])))
