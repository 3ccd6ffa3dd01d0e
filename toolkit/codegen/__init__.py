"""See: the code that a function compiles to, for any GPU, with the reasons."""

from toolkit.codegen.compilation import Compilation, Graph
from toolkit.codegen.diffing import diff
from toolkit.codegen.inspecting import inspect
from toolkit.codegen.kernel import Kernel
from toolkit.records.target import TARGETS, Target

__all__ = ["TARGETS", "Compilation", "Graph", "Kernel", "Target", "diff", "inspect"]
