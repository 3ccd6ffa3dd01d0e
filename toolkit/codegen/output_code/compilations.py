"""From the texts of a job's graphs to one CompilationRecord."""

import ast
import json
import re
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

from toolkit.codegen import findings
from toolkit.codegen.output_code import externs, kernels
from toolkit.codegen.output_code.definitions import KernelDefinition, definitions_in
from toolkit.codegen.output_code.nodes import as_functions, nodes_in_comment, nodes_in_graph
from toolkit.codegen.output_code.texts import FoundTexts, GraphText
from toolkit.codegen.output_code.wrappers import WrapperCall, WrapperTensor, WrapperWalk
from toolkit.errors import FileError, ToolkitWarning
from toolkit.records.compilation import CompilationRecord, ExternCall, GraphRecord, Step
from toolkit.records.kernel import KernelRecord, Launch, Origin
from toolkit.records.machine import Platform
from toolkit.records.target import TARGETS, Target

_RULES = [kernels.narrow_index, findings.rereads, findings.small_grid, findings.atomics, findings.int64_index]
_NEVER = "# Inductor writes no file with {}."
_ONLY_IN_A_FOLDER = "# {} is in a torch_compile_debug folder, and not in the generated code."
_DEVICE = re.compile(r"DeviceProperties\(type='(\w+)'.*?multi_processor_count=(\d+), cc='?(\w+)")


def compilation_of(found: FoundTexts) -> CompilationRecord:
    """A graph that cannot be read is left out with a warning, unless it is the only one."""
    read: list[_GraphReader] = []
    errors = []
    for text in found.graphs:
        try:
            read.append(_GraphReader(text, {reader.name for reader in read}))
        except FileError as error:
            errors.append(error)
    if not read:
        raise errors[0]
    left_out = [*found.left_out, *(f"A graph is left out. {error}" for error in errors)]
    for sentence in left_out:
        warnings.warn(sentence, ToolkitWarning, stacklevel=4)
    read.sort(key=lambda reader: (reader.number, reader.direction == "backward"))
    target, platform = _machine([reader.text for reader in read])
    gpu = target or TARGETS["h100"]
    records = [k for reader in read for k in reader.kernels]
    record = CompilationRecord(
        found.path.resolve().name,
        platform,
        target,
        False,
        {},
        tuple(reader.graph for reader in read if reader.graph),
        tuple(k if k.is_cpp else replace(k, findings=findings.of_kernel(k, gpu, _RULES)) for k in records),
        lacks=(*_lacks(read), *(f"the rest ({sentence.rstrip('.')})" for sentence in left_out)),
    )
    return replace(record, findings=findings.of_compilation(record))


class _GraphReader:
    """`graph` is None for a cache's file of one kernel."""

    def __init__(self, text: GraphText, taken: set[str]) -> None:
        self.text = text
        self.graph: GraphRecord | None = None
        named = re.search(r"# AOT ID: \['(\d+)_(\w+?)'", text.code)
        is_backward = named[2] == "backward" if named else bool(re.search(r"\btangents_\d+,.* = args", text.code))
        self.direction: Any = "backward" if is_backward else "forward"
        self.number = int(named[1]) if named else 0
        while self.name in taken:
            self.number += 1
        if re.search(r"(?m)^(cpp_wrapper_src = |#include <torch/csrc/inductor/(aoti|cpp_wrapper))", text.code):
            raise FileError(
                f"{text.label} launches its kernels from C++, which cannot be read. Compile with torch.compile and "
                "without cpp_wrapper: the kernels are the same."
            )
        if len(re.findall(r"(?m)^ *def call\(", text.code)) > 1:
            raise FileError(f"{text.label} holds the code of several graphs, joined. Load each file, or their folder.")
        try:
            with warnings.catch_warnings(action="ignore"):  # of the file's own escapes
                self._read(ast.parse(text.code), text.code.split("\n"))
        except SyntaxError as error:
            raise self._damaged(error.msg + f", at its line {error.lineno}" * bool(error.lineno)) from None
        except ValueError as error:
            raise self._damaged(f"{error!s:.120}") from None
        except (TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            raise self._damaged(f"{type(error).__name__}: {error!s:.80}") from None

    @property
    def name(self) -> str:
        return f"{self.direction} {self.number}"

    def _damaged(self, reason: str) -> FileError:
        return FileError(f"{self.text.label} is cut off, or not as Inductor wrote it ({reason}). Copy it whole.")

    def _read(self, module: ast.Module, lines: list[str]) -> None:
        defined = {definition.name: definition for definition in definitions_in(module, lines)}
        walk = self.walk = WrapperWalk(module, lines, defined)
        if "call" not in walk.functions:
            if len(defined) != 1 or "async_compile" in self.text.code:
                raise self._damaged("it has no function `call`")
            (only,) = defined.values()
            self.kernels = [replace(kernels.record_of(only, None, walk.sizes), launches=(Launch(),))]
            return
        if not any(isinstance(node, ast.Return) for node in ast.walk(walk.functions["call"])):
            raise self._damaged("its function `call` does not reach its end")
        walk.run()
        beside = self.text.beside
        fx = as_functions(beside.get("fx_graph_transformed.py", ""))
        self.nodes, self._has_fx, self._handles = nodes_in_graph(fx), bool(fx), _provenance(beside)
        launches: dict[str, list[tuple[WrapperCall, Launch]]] = {name: [] for name in defined}
        steps, calls = [], []
        writers: dict[WrapperTensor, int] = {}
        first = {call.name: call for call in reversed(walk.calls)}
        records = {
            name: kernels.record_of(each, first[name].args if name in first else None, walk.sizes)
            for name, each in defined.items()
        }
        for at, call in enumerate(walk.calls):
            if call.name in defined:
                nodes = self._nodes_of(call, defined[call.name] if call is first[call.name] else None)
                launches[call.name].append((call, Launch(nodes, (f"step{at}",))))
            else:
                calls.append(self._extern_call(call, at))
                nodes = (calls[-1].origin.node,) if calls[-1].origin else ()
            read, written = _touched(call, records.get(call.name))
            after = sorted({writers[tensor] for tensor in read if tensor in writers})
            steps.append(Step((f"step{at}",), nodes, "" if call.name in defined else call.name, tuple(after)))
            writers |= dict.fromkeys(written, at)
        self.kernels = [self._placed(record, [each for _, each in launches[name]]) for name, record in records.items()]
        self.graph = GraphRecord(
            self.number,
            self.direction,
            _NEVER.format("Dynamo's graph"),
            fx or _ONLY_IN_A_FOLDER.format("The FX graph"),
            (),
            tuple(self.nodes.values()),
            beside.get("ir_pre_fusion.txt") or _ONLY_IN_A_FOLDER.format("The IR"),
            beside.get("ir_post_fusion.txt") or _ONLY_IN_A_FOLDER.format("The IR"),
            (),
            tuple(calls),
            (),
            self.text.code.strip("\n"),
            tuple(steps),
        )

    def _placed(self, record: KernelRecord, launches: list[Launch]) -> KernelRecord:
        origins = tuple(self.nodes[node] for launch in launches[:1] for node in launch.nodes)
        return replace(record, graph=self.name, origins=origins, launches=tuple(launches))

    def _nodes_of(self, call: WrapperCall, definition: KernelDefinition | None) -> tuple[str, ...]:
        """In the graph's order. The comment on a definition is about the first launch alone."""
        commented = nodes_in_comment(definition.comment) if definition else {}
        if not self._has_fx:
            self.nodes |= commented
        prefix = f"{call.scope}." if self._has_fx and call.scope and not call.scope.startswith("partition_") else ""
        names = {prefix + name for name in (*commented, *self._handles.get(call.handle, ()))}
        return tuple(name for name in self.nodes if name in names)

    def _extern_call(self, call: WrapperCall, at: int) -> ExternCall:
        op, nodes = externs.op_of(call), [self.nodes[name] for name in self._nodes_of(call, None)]
        alike = [node for node in nodes if node.op.split(".")[:2] == op.split(".")[:2]] or nodes
        origin = alike[-1] if alike else Origin(f"step{at}", op)
        origin = replace(origin, fate="extern", by=call.name, work=externs.work_of_call(call, self.walk.sizes))
        self.nodes[origin.node] = origin
        return ExternCall(call.name, externs.kind_of(call), self.name, origin)


def _provenance(beside: dict[str, str]) -> dict[str, list[str]]:
    """The nodes behind each launch. The file is a help, so one that is damaged is passed over."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        handles = json.loads(beside["inductor_provenance_tracking_node_mappings.json"])["cppCodeToPost"]
        return {handle: list(map(str, nodes)) for handle, nodes in handles.items()}
    return {}


def _touched(call: WrapperCall, kernel: KernelRecord | None) -> tuple[list[WrapperTensor], list[WrapperTensor]]:
    """The buffers that a call reads, and those that it writes."""
    if kernel is None:
        read = externs.tensors_of([*call.args, *(value for name, value in call.kwargs.items() if name != "out")])
        written = externs.tensors_of([call.kwargs.get("out"), call.result, *call.result.items.values()])
        written += read[:1] if re.search(r"[a-z]_($|\.)", call.name) else []
    else:
        pointers = [a.name for a in kernel.arguments if a.role in ("pointer", "workspace", "descriptor")]
        given = dict(zip(pointers, externs.tensors_of(call.args), strict=False))
        read, written = (
            [given[a.argument] for a in kernel.accesses if a.kind != other and a.argument in given]
            for other in ("store", "load")
        )
    return [tensor.storage for tensor in read], [tensor.storage for tensor in written]


def _machine(texts: list[GraphText]) -> tuple[Target | None, Platform]:
    """A kernel states its GPU's architecture and SMs. Only a debug folder has the GPU's name and torch's version."""
    script = "\n".join(text.beside.get("fx_graph_runnable.py", "") for text in texts)
    version = found[1] if (found := re.search(r"# torch version: ([\w.]+)", script)) else "unknown"
    name = found[1] if (found := re.search(r"# GPU Hardware Info: *\n# (.+) : \d+", script)) else ""
    device = next(filter(None, (_DEVICE.search(text.code) for text in texts)), None)
    if device is None:
        on_gpu = any(re.search(r"torch\.\w+\._DeviceGuard\(", text.code) for text in texts)
        return None, Platform((name or "a GPU") if on_gpu else "CPU", version, "unknown")
    arch, sms = int(device[3]) if device[3].isdigit() else device[3], int(device[2])
    name = name or f"a GPU with {f'sm_{arch}' if device[1] == 'cuda' else arch} and {sms} SMs"
    target = next((known for known in TARGETS.values() if (known.name, known.sms) == (name, sms)), None)
    with suppress(ValueError):  # an architecture whose limits the toolkit does not know
        target = target or Target(name, arch, sms)
    return target, Platform(name, version, "unknown")


def _lacks(read: list[_GraphReader]) -> list[str]:
    records = [kernel for reader in read for kernel in reader.kernels]
    graphs = [reader.graph for reader in read if reader.graph]
    lacks = ["Dynamo's graph and its breaks, the passes, the refused fusions and the choices of backend"]
    if not graphs:
        lacks.append("the graph and the wrapper, with the kernel's arguments")
    if not all("fx_graph_transformed.py" in reader.text.beside for reader in read):
        lacks.append("the lines of Python, the FX graph and the IR, which a torch_compile_debug folder has")
    if any(not kernel.is_cpp for kernel in records):
        lacks.append("launch configs and every stage from TTIR to SASS, so registers, occupancy and their findings")
    lacks += ["the node behind each line of a kernel"] * bool(records)
    unsized = sum(kernels.UNKNOWN_BYTES in kernel.guessed for kernel in records)
    unsized += sum(not (call.origin and call.origin.work) for graph in graphs for call in graph.extern_calls)
    return lacks + [f"sizes for {unsized} of the kernels and calls, whose bytes and FLOPs are too low"] * bool(unsized)
