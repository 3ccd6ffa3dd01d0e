"""Reading the files that Inductor wrote in another process. They are parsed, and nothing in them is run."""

import os
from typing import Any

from toolkit.codegen.output_code import texts
from toolkit.records import files


def read(path: str | os.PathLike[str]) -> Any:
    """The record in a toolkit file, or a CompilationRecord of what Inductor wrote to a file, a log or a folder.

    >>> read("torch_compile_debug").kernels
    """
    if not texts.is_inductors(path):
        return files.read(path)
    from toolkit.codegen.output_code.compilations import compilation_of

    return compilation_of(texts.found_in(path))
