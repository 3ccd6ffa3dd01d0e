"""Making a child process answer for a GPU that it does not have."""

from toolkit import paths

paths.make_inductor_cache_dir()  # before the modules here import Dynamo
