"""Tuning a step's graph: which passes and settings to compile it with."""
