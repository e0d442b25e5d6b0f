"""Experiments beside the main chain. The `run` of each is its command."""
