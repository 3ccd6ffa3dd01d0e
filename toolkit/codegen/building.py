"""The binaries of recorded kernels, from the build pool."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from toolkit.codegen import configs, line_maps
from toolkit.errors import ToolkitError, fp64_cause
from toolkit.records.kernel import Binary, KernelRecord, Width
from toolkit.records.target import Target


@dataclass(frozen=True)
class Built:
    """`output` is kept for the disassembly, which takes longer than the compilation and is seldom read."""

    binary: Binary
    output: Any
    grid: tuple[int, int, int] | None


def source_lines(kernel: KernelRecord, stage: str, text: str) -> list[int | None]:
    """For each line of a stage's text, a line of the kernel's source, from 1."""
    in_source = {number: line for line, number in enumerate(kernel.module_lines, 1) if number}
    return [in_source.get(number or 0) for number in line_maps.module_lines(stage, text)]


def build(kernels: Sequence[KernelRecord], target: Target) -> list[Built | ToolkitError]:
    """Each kernel's binary for its `config`. This executes `kernel.module`, so it is never given a loaded record."""
    from toolkit._seam.inductor import setup
    from toolkit.kernels.building import build_all

    def key(kernel: KernelRecord) -> str:
        return f"{kernel.module}{kernel.config}{kernel.sizes}"

    setup.warm_up()
    distinct = {key(kernel): kernel for kernel in kernels}
    built = dict(
        zip(distinct, build_all([partial(_build, kernel, target) for kernel in distinct.values()]), strict=True)
    )
    for name, kernel in distinct.items():
        if isinstance(error := built[name], ToolkitError) and (floats := _python_floats(kernel)):
            module = kernel.module
            for argument in floats:
                module = module.replace(f"{argument!r}: 'fp64'", f"{argument!r}: 'fp32'")
            if isinstance(build_all([partial(_build, replace(kernel, module=module), target)])[0], Built):
                error.args = (f"{fp64_cause(floats)}\n{error}",)
    return [built[key(kernel)] for kernel in kernels]


def _build(kernel: KernelRecord, target: Target) -> Built:
    """In a worker."""
    from toolkit import patching
    from toolkit._seam.inductor import autotuners, setup
    from toolkit._seam.triton.binaries import output_of
    from toolkit.codegen import kernel_records
    from toolkit.kernels import binaries
    from toolkit.triton_configs import config_dict

    setup.use_private_caches(patching.Patches(), "inductor")
    if kernel.config_basis == "chosen" and (reason := configs.why_wrong(kernel)):
        raise ToolkitError(f"{kernel.name:.60} cannot take this config: {reason}.")
    loaded = autotuners.load(kernel.module, kernel.function)
    # A record keeps a setting such as a dtype as text. The module has the object.
    candidates = autotuners.describe(loaded).configs
    same = (config for config in candidates if kernel_records.settings(config) == kernel.config)
    config = next(same, {**config_dict(candidates[0]), **kernel.config})
    output = output_of(autotuners.compile_config(loaded, config))
    used = binaries.resources(output)
    stages = {name: line_maps.without_paths(text) for name, text in output.stages.items()}
    stage = "amdgcn" if target.is_amd else "ptx"
    lines = source_lines(kernel, stage, stages[stage])
    found = Counter((lines[i.line], i.kind, i.width_bytes) for i in binaries.memory_instructions(stages[stage]))
    binary = Binary(
        used.registers,
        used.spills,
        used.stack_bytes,
        used.shared_bytes,
        used.warps,
        target.occupancy(used.registers, used.shared_bytes, used.warps),
        tuple(Width(*key, count) for key, count in found.items()),
        stages,
    )
    to_disassemble = replace(output, stages={"ptx": output.stages["ptx"]}) if output.cubin else None
    return Built(binary, to_disassemble, kernel_records.grid_for(loaded, config, kernel.sizes))


def _python_floats(kernel: KernelRecord) -> list[str]:
    """The arguments that Inductor declares as fp64, where Triton's own launch would declare fp32."""
    in_graph = kernel.kind == "hand_written" and kernel.graph is not None
    return [argument.name for argument in kernel.arguments if in_graph and argument.type == "fp64"]


def disassemble(outputs: Sequence[Any]) -> list[str]:
    """The SASS of each binary, on all cores."""
    from toolkit.kernels.binaries import sass
    from toolkit.kernels.building import build_all

    distinct = {output.cubin: output for output in outputs}
    texts = dict(zip(distinct, build_all([partial(sass, output) for output in distinct.values()]), strict=True))
    if error := next((text for text in texts.values() if isinstance(text, ToolkitError)), None):
        raise error
    return [line_maps.without_paths(str(texts[output.cubin])) for output in outputs]
