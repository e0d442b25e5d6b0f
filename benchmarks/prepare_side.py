"""One side of `benchmarks.prepare`. It runs as a script, so that it imports only what a user's program would.

Each line of its input names a round's file. It answers in JSON, once when it has loaded and then for each line.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

Work = Callable[[Path], object]


def ours(name: str) -> tuple[Work, str]:
    import vmmoe_jax
    from vmmoe_jax.inference.encoders import load_encoder

    encoder = load_encoder(name)
    precision = "bfloat16" if encoder.uses_bfloat16 else "float32"
    return lambda file: vmmoe_jax.prepare(file, file.with_suffix(""), encoder=encoder), precision


def peer(name: str, dtype: str, batch_size: str) -> tuple[Work, str]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, model_kwargs={"dtype": dtype})
    if model.transformers_model.config.model_type == "t5":
        del model[2:]  # GTR is stored as its raw mean

    def encode(file: Path) -> None:
        vectors = model.encode(json.loads(file.with_suffix(".concepts").read_text()), batch_size=int(batch_size))
        np.save(file.with_suffix(f".{dtype}-{batch_size}.npy"), vectors)

    return encode, str(model.dtype).removeprefix("torch.")


if __name__ == "__main__":
    work, precision = (peer if sys.argv[2:] else ours)(*sys.argv[1:])
    print(json.dumps(precision), flush=True)
    for line in sys.stdin:
        began = time.process_time()
        work(Path(line.rstrip("\n")))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # KiB. It starts at the parent's, which is smaller
        print(json.dumps([time.process_time() - began, 1024 * peak]), flush=True)
