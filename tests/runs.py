"""What runs' folders hold, in forms that can be compared."""

import jax
import tensorstore

from vmmoe_jax.training.checkpoints import read_weights
from vmmoe_jax.training.run import Run, saved_steps


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def final_weights(folder):
    last = folder / "checkpoints" / str(saved_steps(folder / "checkpoints")[-1])
    return jax.device_get(read_weights(last, Run.open(folder).model().model_def.shapes_on()))


def results(folder):
    """The log, less what depends on the clock."""
    timed = ("concepts_per_second", "mfu")
    return [{key: value for key, value in line.items() if key not in timed} for line in Run.open(folder).history()]


def flip_a_weight(checkpoint, item="weights", name="concept.kernel"):
    """Changes the lowest bit of one stored number, and leaves files that can be read."""
    store = {"driver": "ocdbt", "base": f"file://{checkpoint / item}", "path": name}
    array = tensorstore.open({"driver": "zarr", "kvstore": store}).result()
    values = array.read().result()
    values.reshape(-1).view("uint32")[-1] ^= 1
    array.write(values).result()
