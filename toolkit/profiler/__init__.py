"""Where a step's time and memory go: measured on a GPU, or estimated for one."""

from toolkit.profiler.profiling import OutOfGpuMemory, profile
from toolkit.profiler.result import Profile

__all__ = ["OutOfGpuMemory", "Profile", "profile"]
