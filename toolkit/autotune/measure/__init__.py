"""Measuring: checking and timing a config on a GPU, in a worker that may crash."""
