"""Finding the user's own lines in a stack, and the line and module behind a graph node."""

import contextlib
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import fx

from toolkit.records.kernel import Place

TORCH, TOOLKIT = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/"
LAYERS = f"{TORCH}nn/modules/"
_LIBRARIES = (str(Path(TORCH).parent), str(Path(re.__file__).parents[1]))
_COMPILER = (
    TORCH,
    f"{Path(TORCH).parent}/triton/",
    *(f"{TOOLKIT}{part}/" for part in ("_seam", "codegen", "compiler", "lowering", "profiler")),
    f"{TOOLKIT}patching.py",
)
GRADIENT_SUM = "Gradient addition"  # in the trace of the sum that autograd makes for a tensor with two uses
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n {3,}(.*))?')


def is_users(file: str) -> bool:
    """Whether a file is neither the toolkit's nor an installed library's."""
    return not file.startswith((*_LIBRARIES, TOOLKIT, "<frozen", "<eval_with_key", "<string>"))


def place_of(frames: Iterable[tuple[str, Any, str | None]]) -> Place | None:
    """The innermost of (file, line, text), outermost first, that is not the compiler's; else a torch layer's, or any.

    Unlike `is_users`, this takes a library's line: a model's ops are written where its layers are.
    """
    stack = list(frames)
    own = [frame for frame in stack if not _is_compilers(frame[0])]
    if not stack:
        return None
    file, line, text = (own or [frame for frame in stack if frame[0].startswith(LAYERS)] or stack)[-1]
    return Place(file_label(file), int(line or 0), (text or "").strip())


def running_line(outermost: CodeType) -> Place | None:
    """Inside a call of `outermost`: the innermost line that is not the compiler's, or else that of a torch layer."""
    found = None
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code is outermost:
            break
        if not _is_compilers(file := frame.f_code.co_filename):
            found = file, line
            break
        if found is None and frame.f_code.co_name == "forward" and file.startswith(f"{TORCH}nn/"):
            found = file, line
    return found and place_of([(*found, linecache.getline(found[0], found[1] or 0))])


def _is_compilers(file: str) -> bool:
    return file.startswith((*_COMPILER, "<", contextlib.__file__)) and not file.startswith("<ipython")


def file_label(file: str) -> str:
    """'In[3]' for a notebook's cell, else the file's name with no folder."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    label = shell.compile.format_code_name(file) if shell else None
    return label[1] if label else Path(file).name


def frames_of(node: fx.Node) -> list[tuple[str, str, str]]:
    """The (file, line, text) of each call that led to a node, outermost first."""
    return _FRAME.findall(_nearest(node, lambda meta: meta.get("stack_trace")).get("stack_trace") or "")


def module_of(node: fx.Node) -> str:
    """The path of the innermost module that led to a node, or to the forward node that it differentiates."""
    keys = "fwd_nn_module_stack", "nn_module_stack"
    # A pattern's replacement keeps the stack trace alone, which it shares with what is left of the same call.
    around, before, after = [node], node, node
    for _ in range(0 if any(key in node.meta for key in keys) else 32):
        around += [before := before.prev, after := after.next]
    alike = (n.meta for n in around if n is node or n.meta.get("stack_trace", 0) == node.meta.get("stack_trace"))
    meta = next((meta for meta in alike if any(key in meta for key in keys)), None)
    trace = node.meta.get("stack_trace") or GRADIENT_SUM
    if meta is None and GRADIENT_SUM not in trace:  # it has a line, and that is in no module
        return ""
    meta = meta or _nearest(node, lambda meta: any(key in meta for key in keys))
    stack = meta.get(keys[0]) or meta.get(keys[1])
    return next(reversed(stack.values()))[0] if stack else ""


def _nearest(node: fx.Node, has_answer: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
    """A node that a pass made may have no metadata. The nearest node that uses it is from the same line, as a rule."""
    level = [node]
    for _ in range(4):
        if meta := next((n.meta for n in level if has_answer(n.meta)), None):
            return meta
        level = ([user for n in level for user in n.users if user.op != "output"] or level[0].all_input_nodes)[:16]
        if not level:
            break
    return {}
