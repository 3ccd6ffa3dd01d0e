"""Inductor: its options, lowerings, scheduler, kernels and wrappers."""

from toolkit import paths

paths.make_inductor_cache_dir()  # before the modules here import Dynamo
