"""Finding each graph's generated code: in an `output_code.py`, a debug folder, a cache's file or a log."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.errors import FileError
from toolkit.records.files import MAX_FILE_BYTES

MAX_CODE_BYTES = 32 << 20
HOW_TO_GET_IT = "Run the job with TORCH_COMPILE_DEBUG=1 TORCHINDUCTOR_FORCE_DISABLE_CACHES=1"

_LOG_TAG = "[__output_code]"
# A saved result quotes such lines too, but never at the start of one of its own.
_GENERATED = re.compile(
    r"(?m)^(from torch\._inductor\.(async_compile|codecache|runtime) import|#include <torch/csrc/inductor/)"
)
_SUFFIXES = (".py", ".cpp", ".log", ".out", ".err", ".txt")
_PROCESS = re.compile(r"(\[rank\d+\]).*|.*\d\d:\d\d:\d\d[.\d]* (\d+) .*")


@dataclass(frozen=True)
class GraphText:
    """`label` says where `code` is from. `beside` has the other files of its debug folder, by name."""

    label: str
    code: str
    beside: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class FoundTexts:
    """`left_out` has a sentence for each part of the source that is not among the `graphs`."""

    path: Path
    graphs: list[GraphText]
    left_out: list[str] = field(default_factory=list)


def is_inductors(path: Any) -> bool:
    """Whether `path` is for this reader, if only to say what is wrong with it."""
    if not isinstance(path, (str, os.PathLike)):
        return False
    file = Path(path).expanduser()
    if not os.path.isfile(file):
        return os.path.isdir(file)
    text = _text(file)
    is_saved = re.match(r'\s*\{\s*"', text)
    return not is_saved and (file.suffix in _SUFFIXES or _LOG_TAG in text or bool(_GENERATED.search(text)))


def found_in(path: str | os.PathLike[str]) -> FoundTexts:
    source = Path(path).expanduser()
    found = _in_folder(source) if source.is_dir() else _in_file(source)
    if sum(len(graph.code) for graph in found.graphs) > MAX_CODE_BYTES:
        raise FileError(f"{path} has more than the {MAX_CODE_BYTES >> 20} MB of code that can be read. Load one graph.")
    return found


def _text(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise FileError(f"{file} is larger than the {MAX_FILE_BYTES >> 20} MB that a file may be.")
        content = file.read_bytes()
    except OSError as error:
        raise FileError(f"Cannot load {file}: {error.strerror}. Check its permissions.") from None
    return re.sub(r"\r+\n?", "\n", content.decode(json.detect_encoding(content), errors="replace"))


def _in_file(file: Path) -> FoundTexts:
    text = _text(file)
    if _LOG_TAG in text or re.search(r"(?m)^Output code:", text):
        return _in_log(file, text)
    if not _GENERATED.search(text):
        if (file.parent / "output_code.py").is_file() and file.name != "output_code.py":
            raise FileError(f"Cannot load {file}: it holds no generated code. Load its folder, which does.")
        raise FileError(
            f"Cannot load {file}: it {'holds no code that Inductor generated' if text.strip() else 'is empty'}. "
            f"{HOW_TO_GET_IT}, and load the folder torch_compile_debug."
        )
    return FoundTexts(file, [GraphText(str(file), text, _beside(file) if file.name == "output_code.py" else {})])


def _beside(file: Path) -> dict[str, str]:
    patterns = "fx_graph_transformed.py", "fx_graph_runnable.py", "ir_*_fusion.txt", "*_node_mappings.json"
    return {other.name: _text(other) for pattern in patterns for other in file.parent.glob(pattern)}


def _in_log(file: Path, text: str) -> FoundTexts:
    """Each line has a prefix, and the lines of several ranks may alternate."""
    processes: dict[str, list[tuple[int, list[str]]]] = {}
    has_prefixes, writing = _LOG_TAG in text, set()
    for number, line in enumerate(text.split("\n"), 1):
        prefix, tag, rest = line.partition(_LOG_TAG) if has_prefixes else ("", _LOG_TAG, f" {line}")
        if not tag:
            continue
        process = (found[1] or f"process {found[2]}") if (found := _PROCESS.search(prefix)) else ""
        if rest.startswith(" Output code written to"):
            writing.discard(process)
        elif (is_header := rest.startswith(" Output code:")) or process not in processes:
            processes.setdefault(process, []).append((number, [] if is_header else [rest[1:]]))
            writing.add(process)
        elif process in writing:
            processes[process][-1][1].append(rest[1:])
    graphs: dict[str, list[GraphText]] = {}
    for process, parts in processes.items():
        for at, lines in parts:
            if _GENERATED.search(code := "\n".join(lines)) or "def call(" in code:
                graphs.setdefault(process, []).append(GraphText(f"The code from line {at} of {file}", code))
    if not graphs:
        raise FileError(f"{file} has no graph's code from its start on. Keep the whole log of TORCH_LOGS=output_code.")
    first, *others = graphs
    more = f"Only {first} is read. For {', '.join(others):.200}, load a file with its lines alone."
    return FoundTexts(file, graphs[first], [more] * bool(others))


def _in_folder(folder: Path) -> FoundTexts:
    """torch_compile_debug/run_TIME-pid_N/torchinductor/model__0_forward_1.0/, or any level of that."""
    runs: dict[Path, list[Path]] = {}
    for depth in range(5):
        for name in ("output_code.py", "output_code.cpp", "fx_graph_runnable.py"):
            for file in folder.glob("*/" * depth + name):
                runs.setdefault(file.parent.parent, []).append(file.parent)
    if not runs:
        if next(folder.glob("??/c*.py"), None):
            raise FileError(
                f"Cannot load {folder}: it is a cache, which mixes the graphs of many programs. Load one of its files; "
                "grep -rl 'def call' lists those with a graph."
            )
        raise FileError(
            f"Cannot load {folder}: it has no output_code.py. Inductor writes none for a graph that comes from its "
            f"cache. {HOW_TO_GET_IT}."
        )
    *earlier, last = sorted(runs, key=_naturally)
    left_out = [f"Only the last of {len(runs)} runs is read, {last}. For another, load its folder."] * bool(earlier)
    graphs = []
    # The number after the dot counts the graphs in the order of their compilation.
    for each in sorted(set(runs[last]), key=lambda each: (_naturally(each.suffix), _naturally(each))):
        if code := next((f for f in (each / "output_code.py", each / "output_code.cpp") if f.is_file()), None):
            graphs.append(GraphText(str(code), _text(code), _beside(code)))
        else:
            left_out.append(f"{each} has no output_code.py, so its compilation did not finish.")
    if not graphs:
        raise FileError(f"Cannot load {folder}: {left_out[-1]} Its fx_graph_runnable.py compiles it again.")
    return FoundTexts(folder, graphs, left_out)


def _naturally(name: Any) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))
