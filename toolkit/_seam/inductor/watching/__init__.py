"""Watching Inductor at work: its passes, lowerings, scheduler and kernels."""
