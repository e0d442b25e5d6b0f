"""Using a trained model: bundles, prediction and generation."""
