"""Rewrites of the Triton kernels that Inductor generates, and the means to write your own. See docs/rewrites.md."""

from toolkit.autotune.rewrites import rules
from toolkit.autotune.rewrites.analysis import Shapes, need_float32, need_plain, need_whole_rows
from toolkit.autotune.rewrites.combine import Variant, describe, rebuild, variants
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.memory import Access, accesses, index, symbol
from toolkit.autotune.rewrites.syntax import find, match, text
from toolkit.autotune.rewrites.twin import float64_twin

__all__ = [
    "Access",
    "Kernel",
    "Shapes",
    "Variant",
    "accesses",
    "describe",
    "find",
    "float64_twin",
    "index",
    "match",
    "need",
    "need_float32",
    "need_plain",
    "need_whole_rows",
    "rebuild",
    "rewrite",
    "rules",
    "symbol",
    "text",
    "variants",
]
