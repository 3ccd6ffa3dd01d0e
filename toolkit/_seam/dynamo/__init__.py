"""Dynamo: compiled callables, their frames and their graphs."""

from toolkit import paths

paths.make_inductor_cache_dir()  # before the modules here import Dynamo
