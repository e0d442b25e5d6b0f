"""Readers of labelled benchmarks, which are scored as they are and never become a data set."""
