"""From a data set to a run. Imports neither PyTorch nor TensorFlow."""
