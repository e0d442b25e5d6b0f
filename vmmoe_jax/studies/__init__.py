"""Downstream studies of a concept model: translation, analogies and GLUE."""
