"""Whether two compilations of one call, for two targets, are of the same program."""

import re
from itertools import zip_longest

from toolkit.records.compilation import CompilationRecord

# The device is the target's, and hand-written kernels are numbered as the process meets them.
_INCIDENTAL = re.compile(r"(?:torch\.)?device\(type=[^)]*\)|'(?:cpu|meta|cuda(?::\d+)?)'|(?<=_idx=)\d+")


def program_change(before: CompilationRecord, after: CompilationRecord) -> str:
    """A sentence on the first line that differs in Dynamo's graphs or in hand-written kernels; "" if none does."""
    for old, new in zip_longest(_lines(before), _lines(after), fillvalue="nothing"):
        if _INCIDENTAL.sub("device", old) != _INCIDENTAL.sub("device", new):
            return (
                f"{after.function} is not the program that it was for {before.platform.card}: it has `{new:.160}` "
                f"where it had `{old:.160}`. A variable that it reads has changed, or it depends on the device. "
                "To compare like with like, inspect it again for each target."
            )
    return ""


def _lines(c: CompilationRecord) -> list[str]:
    texts = [graph.captured for graph in c.graphs if graph.direction == "forward"]
    texts += [kernel.source for kernel in c.kernels if kernel.kind == "hand_written"]
    return [line.strip().rstrip(",") for text in texts for line in text.splitlines()]
