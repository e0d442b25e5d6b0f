"""The closed loop: a model continues real openings, and what it makes is measured beside the real continuations."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float32
from numpy.lib.stride_tricks import sliding_window_view

from vmmoe_jax.evaluation.pool import Pool
from vmmoe_jax.evaluation.ranking import blocks, require_finite
from vmmoe_jax.inference.model import Model
from vmmoe_jax.inference.options import Sampling
from vmmoe_jax.inference.products import products_with
from vmmoe_jax.metrics import cosine, unit

OPENING, STEPS = 4, 32
SHORTEST = OPENING + 4  # of a document that may serve
SAME = 0.98  # a cosine
LOOP_REACH, LOOP_LENGTH = 8, 3
PERCENTILES = (10, 50, 90)

Steps = Float32[np.ndarray, "rollouts steps width"]
Snap = Callable[[np.ndarray], np.ndarray]


class Rollouts:
    """The starts of some of a pool's documents. `training` supplies the real concepts that outputs are held against."""

    def __init__(self, pool: Pool, training: Pool, most: int, rng: np.random.Generator) -> None:
        documents = rng.permutation(np.flatnonzero(pool.lengths >= SHORTEST))[:most]
        place, lengths = np.arange(OPENING + STEPS), pool.lengths[documents, None]
        rows = pool.bounds[documents, None] + np.minimum(place, lengths - 1)
        self.ids, self.within = pool.ids[rows], (place < lengths)[:, OPENING:]  # a real document may end sooner
        self.openings, self.real = np.split(pool.vectors[rows], [OPENING], axis=1)
        self.roles = pool.roles[rows]  # past a document's end, that of its last concept
        self._training, self._centre = training, unit(training.vectors).mean(0)
        self._cosines = products_with(unit(training.candidates), rough=True)

    def __len__(self) -> int:
        return len(self.openings)

    def made(
        self, mode: str, model: Model, domain: str | None, sampling: Sampling, snap: Snap
    ) -> tuple[Steps, Bool[np.ndarray, "rollouts steps"]]:
        """A mode's outputs, and which of them count. No mode filters repeats or stops early."""
        snapped = []

        def feedback(step: int, output: np.ndarray) -> np.ndarray | None:
            require_finite(output, "the model generated a vector")
            if mode == "quantised":
                snapped.append(snap(output))
                return snapped[-1]
            return self.real[:, step] if mode == "teacher_forced" else None

        outputs, _ = model.roll_out(self.openings, STEPS, sampling, domain=domain, roles=self.roles, feedback=feedback)
        return np.stack(snapped, axis=1) if snapped else outputs, self.within | (mode != "teacher_forced")

    def measure(
        self, outputs: Steps, counted: Bool[np.ndarray, "rollouts steps"], *, quantised: bool = False
    ) -> dict[str, Any]:
        """docs/generation.md defines the figures. Outputs that are `quantised` already stand for texts."""
        whole = unit(np.concatenate([self.openings, outputs], axis=1))
        steps, cosines = whole[:, OPENING:], whole[:, OPENING:] @ whole.mT
        behind = np.arange(OPENING, whole.shape[1])[:, None] - np.arange(whole.shape[1])

        # Noise keeps vectors apart that would be read as one sentence, so repeats are judged after snapping.
        flat = whole.reshape(-1, whole.shape[-1])
        closest = np.concatenate([self._cosines(flat[block]).argmax(1) for block in blocks(len(flat))])
        snapped = unit(self._training.vectors[self._training.first_rows[closest]]).reshape(whole.shape)
        nearest, read = cosine(whole, snapped)[:, OPENING:][counted], whole if quantised else snapped
        same = (read[:, OPENING:] @ read.mT > SAME) & (behind > 0)
        stuck = (same & (behind <= LOOP_REACH)).any(-1) & counted

        # Centred, or the part that all of a domain's concepts share would pass for a topic.
        topics = unit(self.openings).mean(1) - self._centre
        on_topic = cosine(steps - self._centre, topics[:, None])
        affinity = unit((steps - self._centre).mean(1, where=counted[..., None])) @ unit(topics).T
        pairs = len(self) * (len(self) - 1)
        return {
            "loop_rate": float(sliding_window_view(stuck, LOOP_LENGTH, axis=1).all(-1).any(-1).mean()),
            "distinct_share": float(1 - same.any(-1).mean(where=counted)),
            "topic_cosine": float(on_topic.mean(where=counted)),
            "topic_cosine_by_step": [
                float(at[ok].mean()) for at, ok in zip(on_topic.T, counted.T, strict=True) if ok.any()
            ],
            "nearer_own_opening": float((affinity.diagonal()[:, None] > affinity).sum() / pairs) if pairs else None,
            "step_cosine": np.percentile(cosines[:, behind == 1][counted], PERCENTILES).tolist(),
            "nearest_distance": np.percentile((1 - nearest).clip(min=0), PERCENTILES).tolist(),
        }
