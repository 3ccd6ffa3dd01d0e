"""Triton kernels apart from any compilation: their source, their launch configs, and their binaries."""
