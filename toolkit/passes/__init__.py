"""Graph passes: write one in a cell, or apply the built-in ones.

>>> from toolkit import passes
>>> fast = passes.apply(model, ["attention_masks", my_pass])
"""

from toolkit.passes.applying import apply
from toolkit.passes.builtin import ALTERNATIVES, BUILT_IN
from toolkit.passes.constants import constant
from toolkit.passes.definition import Pass, graph_pass
from toolkit.passes.editing import insert, replace
from toolkit.passes.reading import arguments, calls, is_same_shape, is_undisturbed, is_used_once, number, value

__all__ = [
    "ALTERNATIVES",
    "BUILT_IN",
    "Pass",
    "apply",
    "arguments",
    "calls",
    "constant",
    "graph_pass",
    "insert",
    "is_same_shape",
    "is_undisturbed",
    "is_used_once",
    "number",
    "replace",
    "value",
]
