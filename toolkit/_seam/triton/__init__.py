"""Triton: its JIT, compiler, cache and driver. Inductor, which is slow to import, is left out."""
