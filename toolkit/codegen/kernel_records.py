"""From a kernel's draft and its loaded module to its record."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from toolkit._seam.inductor import autotuners
from toolkit._seam.inductor.watching.graphs import fastest_alternatives
from toolkit.codegen.accesses import bytes_moved
from toolkit.compiler.switching import choice_behind
from toolkit.kernels.generated import GeneratedKernel
from toolkit.records.compilation import Choice
from toolkit.records.drafts import GraphDraft, KernelDraft
from toolkit.records.kernel import Argument, KernelRecord, MemoryAccess, Origin, Setting
from toolkit.records.tuning import Config
from toolkit.triton_configs import as_config, config_dict

_ASSIGNED = re.compile(r"\s*(?:_?(tmp\d+)\w*(?:, )?)+ =")


def of_graph(name: str, graph: GraphDraft, choices: tuple[Choice, ...], ran: bool) -> KernelRecord:
    """The record of one of a graph's kernels. `ran` says that the graph's kernels were launched."""
    draft = graph.kernels[name]
    if draft.cpp is not None:
        return _cpp_record(name, graph.name, draft)
    nodes = {node for launch in draft.launches for node in launch.nodes}
    for choice in choices:
        if choice.guessed and choice.chosen.backend != "ATen" and choice.origin and choice.origin.node in nodes:
            draft.guessed.append(f"the template for {choice.op}")
    if others := draft.alternatives:
        fastest = fastest_alternatives(graph.loaded)
        draft.launches *= name == next((other for other in others if other in fastest), others[0])
        draft.guessed += [f"which of {len(others)} alternative kernels runs"] * (not ran)
    loaded = graph.loaded[name]
    if planned := choice_behind(loaded):
        return _winner_record(name, graph.name, draft, *planned)
    if not ran:
        return triton_record(name, graph.name, draft, loaded)
    # A kernel that has been launched no longer has its candidate configs.
    return triton_record(name, graph.name, draft, GeneratedKernel.of(loaded).autotuner, autotuners.timed_config(loaded))


def _cpp_record(name: str, graph: str, draft: KernelDraft) -> KernelRecord:
    accesses = tuple(access for access, _, _ in draft.accesses)
    return KernelRecord(
        name,
        "cpp",
        graph,
        (draft.cpp or "").strip("\n"),
        origins=tuple(draft.origins),
        launches=tuple(draft.launches),
        arguments=tuple(draft.declared.values()),
        accesses=accesses,
        bytes_moved=bytes_moved(accesses, draft.tensor_bytes),
    )


def triton_record(name: str, graph: str | None, draft: KernelDraft, kernel: Any, winner: Any = None) -> KernelRecord:
    """`kernel` has its candidate configs still. `winner` is the config that a GPU launched, if one did."""
    text, facts = GeneratedKernel.of(kernel), autotuners.describe(kernel)
    source, kind = text.listing, text.label
    located = _locate(draft, text.memory_lines(list(draft.tensor_bytes)))
    accesses = tuple(access for access, _ in located)
    configs = tuple(settings(config) for config in facts.configs)
    config = facts.configs[0] if winner is None else winner
    searched = len(configs) > 1 or bool(text.meta("inductor_meta", "coordinate_descent_tuning") and facts.size_hints)
    extra = text.meta("inductor_meta", "extra_launcher_args") or ()
    passed = zip(reversed(extra), reversed(draft.call or ()), strict=False)
    sizes = {**draft.sizes, **{key: value for key, value in passed if value is not None}}
    written = {access.argument for access in accesses if access.kind != "load"}
    mutated = written if kind == "hand_written" else set(text.meta("inductor_meta", "mutated_arg_names") or ())
    return KernelRecord(
        name,
        kind,
        graph,
        source,
        text.name,
        text.text,
        text.listing_lines,
        tuple(draft.origins),
        _line_origins(source, draft, located, whole=kind in ("template", "hand_written")),
        tuple(draft.launches),
        _arguments(text, facts, config, draft, mutated),
        accesses,
        bytes_moved(accesses, draft.tensor_bytes),
        facts.size_hints,
        (*re.findall(r"_hint=((?:Reduction|Tile)Hint\.\w+)", text.text), *facts.hints),
        configs,
        settings(config),
        "only" if not searched and settings(config) == configs[0] else "guessed" if winner is None else "timed",
        sizes,
        grid_for(kernel, config, sizes),
        tuple(dict.fromkeys(draft.guessed)),
    )


def _winner_record(
    name: str, graph: str, draft: KernelDraft, default: GeneratedKernel, winner: GeneratedKernel, config: Config
) -> KernelRecord:
    """What a tuning launches in the place of Inductor's kernel."""
    launched, rest = winner.configured(config)
    record = replace(triton_record(name, graph, draft, launched.autotuner, as_config(rest)), config_basis="tuned")
    if winner.text == default.text:
        return record
    # What Inductor knew of the accesses need not hold for a rewrite's, which touch the same memory in other ways.
    accesses = tuple(replace(access, obstacle="", remedy="") for access in record.accesses)
    reported = tuple(access for access, _, _ in draft.accesses)
    return replace(record, accesses=accesses, bytes_moved=bytes_moved(reported, draft.tensor_bytes))


def settings(config: Any) -> dict[str, Setting]:
    values = config_dict(config).items()
    return {key: v if isinstance(v, (int, float, str, type(None))) else str(v) for key, v in values}


def grid_for(kernel: Any, config: Any, sizes: dict[str, int]) -> tuple[int, int, int] | None:
    """None where the grid of a hand-written kernel is known for other configs only."""
    try:
        return autotuners.grid(kernel, config, sizes)
    except (NameError, AssertionError):
        return None


def _arguments(
    text: GeneratedKernel, facts: autotuners.Description, config: Any, draft: KernelDraft, mutated: set[str]
) -> tuple[Argument, ...]:
    signature, constants, arguments = text.signature, facts.constants | config_dict(config), []
    for name in text.parameters:
        kind, divisible = signature.get(name, "constexpr"), text.is_aligned(name)
        known = draft.declared.get(name, Argument(name, kind, "constexpr"))
        one = name not in facts.constexprs and type(constants.get(name)) is int and constants[name] == 1
        value = str(constants[name]) if name in constants else known.value
        why_not = "" if divisible or kind == "constexpr" else known.why_not
        role = "size" if one else known.role
        arguments.append(Argument(name, kind, role, value, divisible, one, name in mutated, why_not, known.elements))
    return tuple(arguments)


def _locate(
    draft: KernelDraft, in_text: list[tuple[MemoryAccess, str | None]]
) -> list[tuple[MemoryAccess, Origin | None]]:
    """Pair the accesses in the text with those that Inductor reported: loads by variable, the rest in order."""
    waiting = defaultdict(list)
    for access, variable, origin in draft.accesses:
        waiting[access.argument, access.kind, variable].append((access, origin))
    located: list[tuple[MemoryAccess, Origin | None]] = []
    for seen, variable in in_text:
        if queue := waiting.get((seen.argument, seen.kind, variable if seen.kind == "load" else None)):
            access, origin = queue.pop(0)
            located.append(
                (replace(access, line=seen.line, loop=seen.loop, eviction_policy=seen.eviction_policy), origin)
            )
        else:
            located.append((replace(seen, bytes=draft.tensor_bytes[seen.argument]), None))
    return located


def _line_origins(
    source: str, draft: KernelDraft, located: list[tuple[MemoryAccess, Origin | None]], whole: bool
) -> tuple[int | None, ...]:
    """A line belongs to the node that made its variable or its store. A template's body belongs to its op."""
    position = {origin.node: at for at, origin in enumerate(draft.origins)}
    by_line = {access.line: origin for access, origin in located if origin}
    op = (
        next((o for o in draft.origins if re.search(r"mm|conv|attention|triton_kernel", o.op)), None) if whole else None
    )
    found = []
    users: dict[str, Origin | None] = {}
    # Last line first: a variable that Inductor made for no node belongs to the line that uses it.
    for number, line in reversed(list(enumerate(source.split("\n"), 1))):
        named = re.search(r"tmp\d+", line) if _ASSIGNED.match(line) or "device_assert" in line else None
        name = found_name[0] if (found_name := re.search(r"\baccum\d+", line) or named) else ""
        origin = by_line.get(number) or draft.variables.get(name) or op or users.get(name)
        users |= dict.fromkeys(re.findall(r"tmp\d+", line) if origin else (), origin)
        found.append(position.get(origin.node) if origin and line.strip() else None)
    return tuple(reversed(found))
