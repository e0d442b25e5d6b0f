"""Models against baselines on held-out documents. `evaluation.evaluate` is the way in."""
