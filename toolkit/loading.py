"""`tk.load`: a saved result, with the abilities that it had before it was saved."""

import os
from importlib import import_module
from typing import Any

from toolkit.codegen import output_code

# Records that a capability wraps: record type -> (module, what builds the result from the record).
_WRAPPERS = {
    "AccuracyRecord": ("toolkit.diagnosis.report", "Accuracy"),
    "CheckRecord": ("toolkit.emulator.checking.report", "Report"),
    "Comparison": ("toolkit.autotune.benching", "Bench"),
    "CompilationRecord": ("toolkit.codegen.compilation", "loaded"),
    "ProfileRecord": ("toolkit.profiler.result", "loaded"),
    "SweepRecord": ("toolkit.autotune.sweep", "Sweep"),
    "TuningRecord": ("toolkit.autotune.result", "Tuning"),
}


def load(path: str | os.PathLike[str]) -> Any:
    """Open what a result's `.save()` wrote, or what Inductor did. Nothing in the file is run.

    An `output_code.py`, a `torch_compile_debug` folder or a log of `TORCH_LOGS=output_code` gives a compilation.

    >>> tk.load("torch_compile_debug").findings
    >>> fast = tk.load("rms.json").apply(fn)
    """
    record = output_code.read(path)
    if (wrapper := _WRAPPERS.get(type(record).__name__)) is None:
        return record
    return getattr(import_module(wrapper[0]), wrapper[1])(record)
