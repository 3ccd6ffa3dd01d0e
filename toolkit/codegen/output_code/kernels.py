"""A kernel's record, from its definition and its first launch."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import sympy

from toolkit.codegen import accesses, findings
from toolkit.codegen.output_code.definitions import KernelDefinition
from toolkit.codegen.output_code.indexing import indices_of
from toolkit.codegen.output_code.symbols import RecordedSizes, UnknownSize
from toolkit.codegen.output_code.wrappers import WrapperTensor, distinct_elements
from toolkit.kernels.source import KernelSource
from toolkit.records.kernel import Argument, Finding, KernelRecord, MemoryAccess, Setting
from toolkit.records.target import Target

UNKNOWN_BYTES = "its bytes, which leave out what the file gives no size for"
_CPP_BYTES = {"double": 8, "float": 4, "half": 2, "BFloat16": 2, "Half": 2, "bool": 1}
_BY_HAND = ("template", "hand_written")


def record_of(definition: KernelDefinition, args: list[Any] | None, sizes: RecordedSizes) -> KernelRecord:
    """Without its graph, origins and launches. `args` is None for a kernel that the file does not launch."""
    if definition.source is None:
        return _cpp_record(definition, args or [], sizes)
    source = definition.source
    given = _by_name(source, args)
    arguments = tuple(_argument(source, name, given.get(name), sizes) for name in source.parameters)
    pointers = {a.name: a for a in arguments if a.role in ("pointer", "workspace", "descriptor")}
    whole = {name: _bytes(given.get(name), a.type, sizes) for name, a in pointers.items()}
    found, is_whole = _accesses(source, pointers, whole, given, sizes)
    written = {access.argument for access in found if access.kind != "load"}
    mutated = written if source.label == "hand_written" else source.meta("inductor_meta", "mutated_arg_names") or ()
    numbers = {name: sizes.value(size) for name, size in given.items() if isinstance(size, sympy.Expr)}
    known = {name: number for name, number in numbers.items() if number is not None and name not in source.constants}
    grid: Any = tuple(known.get(f"_grid_{axis}") for axis in range(3))
    configs = _configs(source)
    return KernelRecord(
        definition.name,
        source.label,
        None,
        source.listing,
        source.name,
        source.text,
        source.listing_lines,
        arguments=tuple(replace(argument, mutated=argument.name in mutated) for argument in arguments),
        accesses=found,
        bytes_moved=accesses.bytes_moved(found, {name: size or 1 << 62 for name, size in whole.items()}),
        size_hints={axis: int(ast.literal_eval(size)) for axis, size in source.entries("size_hints").items()},
        autotune_hints=tuple(re.findall(r"(?:_hint=|[{(,] ?)((?:Reduction|Tile|Autotune)Hint\.\w+)", source.text)),
        configs=configs,
        config=configs[0] if len(configs) == 1 else {},
        sizes=known,
        grid=None if None in grid else grid,
        guessed=() if is_whole else (UNKNOWN_BYTES,),
    )


def _by_name(source: KernelSource, args: list[Any] | None) -> dict[str, Any]:
    """The wrapper passes all parameters but those that are declared constexpr, and then a fixed grid."""
    extra = source.meta("inductor_meta", "extra_launcher_args") or []
    names = [name for name in source.parameters if name not in source.tunables]
    if args is not None and len(args) != len(names) + len(extra):
        names = [name for name in names if name not in source.constants]
    return dict(zip([*names, *extra], args, strict=True)) if args and len(args) == len(names) + len(extra) else {}


def _argument(source: KernelSource, name: str, value: Any, sizes: RecordedSizes) -> Argument:
    kind, aligned = source.signature.get(name, "constexpr"), source.is_aligned(name)
    constant = source.constants.get(name)
    if kind == "constexpr" or constant is not None:
        one = constant == "1" and name not in source.tunables
        return Argument(name, kind, "size" if one else "constexpr", constant or "", aligned, one)
    if isinstance(value, sympy.Expr) or re.fullmatch(r"[iu](32|64)", kind):
        shown = sizes.show(value) if isinstance(value, sympy.Expr) else ""
        why_not = f"{shown} is not known to be a multiple of 16" if shown and not aligned else ""
        return Argument(name, kind, "size", shown, aligned, why_not=why_not)
    if not kind.startswith(("*", "tensordesc", "nvTmaDesc")):
        return Argument(name, kind, "scalar", str(getattr(value, "name", value if value is not None else "")))
    tensor = value if isinstance(value, WrapperTensor) else WrapperTensor()
    role = (
        "descriptor"
        if kind[0] != "*"
        else "workspace"
        if name.startswith(("ws_ptr", "sem_ptr", "semaphores"))
        else "pointer"
    )
    shown = tensor.name or tensor.storage.name
    start = f"is a view at offset {sizes.show(tensor.offset)}" if tensor.offset else "is not known to be aligned"
    layout = tensor.layout(sizes)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(*layout, strict=True)) if layout else 0
    return Argument(
        name, kind, role, shown, aligned, why_not="" if aligned else f"{shown or name} {start}", elements=reach
    )


def _itemsize(kind: str) -> int:
    """Of '*bf16', '*fp8e4nv' or '*i1'."""
    return max(int(found[0]) // 8, 1) if (found := re.search(r"\d+", kind)) else 0


def _bytes(tensor: Any, kind: str, sizes: RecordedSizes) -> int | None:
    layout = tensor.layout(sizes) if isinstance(tensor, WrapperTensor) else None
    return None if layout is None or not _itemsize(kind) else distinct_elements(*layout) * _itemsize(kind)


def _accesses(
    source: KernelSource,
    pointers: dict[str, Argument],
    whole: dict[str, int | None],
    given: dict[str, Any],
    sizes: RecordedSizes,
) -> tuple[tuple[MemoryAccess, ...], bool]:
    """And whether the bytes of all are known. One whose index cannot be read counts as its whole tensor."""
    indices = {}
    try:
        numbers = {name: size for name, size in given.items() if isinstance(size, sympy.Expr)}
        for line, pointer, each in () if source.label in _BY_HAND else indices_of(source, numbers, sizes):
            indices[source.listing_lines.index(line) + 1, pointer] = each
    except UnknownSize:
        pass
    found, is_whole = [], True
    for seen, _ in source.memory_lines(list(pointers)):
        name, index = seen.argument, indices.get((seen.line or 0, seen.argument))
        access = replace(seen, bytes=whole[name] or 0)
        if index is not None:
            index = index._replace(itemsize=_itemsize(pointers[name].type))
            sizes.buffers[name] = 1 << 62 if whole[name] is None else whole[name]  # type: ignore[assignment]
            try:
                access = accesses.describe(name, seen.kind, name, index, sizes)
                if access.obstacle and not accesses.obstacle(index, 2 * findings.NARROW_BYTES, sizes)[0]:
                    access = replace(access, obstacle="", remedy="")  # with no binary, only this tells narrow from not
            except UnknownSize:
                index = None
        is_whole &= index is not None or whole[name] is not None
        found.append(replace(access, line=seen.line, loop=seen.loop, eviction_policy=seen.eviction_policy))
    return tuple(found), is_whole


def _configs(source: KernelSource) -> tuple[dict[str, Setting], ...]:
    """Only a template and a hand-written kernel state theirs. Heuristics choose the others when a kernel is loaded."""
    stated = {}
    for keyword in source.decorator.keywords:
        if keyword.arg in ("configs", "config", "num_warps", "num_stages"):
            try:
                stated[keyword.arg] = ast.literal_eval(keyword.value)
            except ValueError:
                return ()
    configs = stated.get("configs") or [stated.get("config") or {k: v for k, v in stated.items() if k != "configs"}]
    plain = int, float, str, type(None)
    return tuple({str(k): v if isinstance(v, plain) else str(v) for k, v in each.items()} for each in configs if each)


def _cpp_record(definition: KernelDefinition, args: list[Any], sizes: RecordedSizes) -> KernelRecord:
    """Its loops are not read, so each tensor counts whole."""
    head = re.search(r'extern "C"[^(]*\(([^)]*)\)', definition.cpp)
    declared = [each.strip().rpartition(" ") for each in head[1].split(",")] if head else []
    arguments, found, whole = [], [], {}
    for (kind, _, name), value in zip(declared, args + [None] * len(declared), strict=False):
        if "*" not in kind:
            arguments.append(Argument(name, kind, "size", sizes.show(value) if isinstance(value, sympy.Expr) else ""))
            continue
        element = kind.removeprefix("const ").removeprefix("at::").strip("* ")
        whole[name] = _bytes(value, str(8 * _CPP_BYTES[element]) if element in _CPP_BYTES else element, sizes)
        shown = (value.name or value.storage.name) if isinstance(value, WrapperTensor) else ""
        arguments.append(Argument(name, kind, "pointer", shown, mutated=name.startswith("in_out")))
        ways: Any = ["load"] if "const" in kind else ["load", "store"] if name.startswith("in_out") else ["store"]
        found += [MemoryAccess(name, way, bytes=whole[name] or 0) for way in ways]
    return KernelRecord(
        definition.name,
        "cpp",
        None,
        definition.cpp,
        arguments=tuple(arguments),
        accesses=tuple(found),
        bytes_moved=sum(access.bytes for access in found),
        guessed=(UNKNOWN_BYTES,) * (None in whole.values()),
    )


def narrow_index(kernel: KernelRecord, target: Target) -> Iterator[Finding]:
    """`narrow-access` with no binary: the index or the pointer keeps Triton from proving that even 8 bytes align."""
    told: set[str] = set()
    types = {argument.name: argument.type for argument in kernel.arguments}
    for access in sorted(kernel.accesses, key=lambda access: (access.kind != "load", -access.bytes)):
        is_large = access.bytes >= findings.BUSY_BLOCK_BYTES and findings.share(kernel, access) >= findings.MINOR_SHARE
        if not (is_large and access.expression) or access.kind == "atomic" or _itemsize(types[access.argument]) > 4:
            continue
        cause, advice = findings.obstacle_of(kernel, access)
        if cause and access.argument not in told and not (access.kind == "store" and told):
            told.add(access.argument)
            what = f"{kernel.describe(access.argument)} cannot be {'read' if access.kind == 'load' else 'written'}"
            text = f"{what} 16 bytes at a time at line {access.line}, judging by its index: {cause}."
            yield Finding("narrow-access", text, advice, argument=access.argument, line=access.line)
