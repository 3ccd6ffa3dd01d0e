"""Generating GPU code with no GPU, and watching Inductor while it does so."""

from toolkit import paths

paths.make_inductor_cache_dir()  # before the modules here import Dynamo
