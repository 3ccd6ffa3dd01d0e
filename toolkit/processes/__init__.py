"""The one way to run work in a child process: forked or spawned, with time limits and interrupts."""

from toolkit.processes.child import Child, ask_parent
from toolkit.processes.pool import Pool, cores, isolated, isolated_map

__all__ = ["Child", "Pool", "ask_parent", "cores", "isolated", "isolated_map"]
