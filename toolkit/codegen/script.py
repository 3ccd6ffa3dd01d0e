"""A kernel as a program of its own."""

import ast
import re

from toolkit.errors import ToolkitError
from toolkit.kernels.source import KernelSource
from toolkit.records.kernel import KernelRecord

DTYPES = {
    **{"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "i1": "bool", "u1": "bool"},
    **{f"{sign[0]}{bits}": f"{sign}{bits}" for sign in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2", "fp8e4b8": "float8_e4m3fnuz", "fp8e5b16": "float8_e5m2fnuz"},
}

_MAIN = '''
GRID = {grid}
CONFIG = {config}


def tensor(numel, dtype, device, offset=0):
    """Floats are random. Integers are zero, which is in range wherever they are indices."""
    values = torch.randn(offset + numel) if dtype.is_floating_point else torch.zeros(offset + numel)
    return values.to(device, dtype)[offset:]


def arguments(device="cuda"):
    return {{
{arguments}
    }}


if __name__ == "__main__":
    given = arguments()
    time_ms = triton.testing.do_bench(lambda: {function}[GRID](**given, **CONFIG), return_mode="median")
    print(f"{{time_ms * 1000:.1f}} us on {{torch.cuda.get_device_name()}}")
'''


def standalone(kernel: KernelRecord) -> str:
    """Plain `@triton.jit` source with its grid, config and made-up arguments. It is only assembled here, never run."""
    if kernel.is_cpp:
        raise ToolkitError(f"{kernel.name} is C++. Only a Triton kernel exports as a script; its .source has the code.")
    if kernel.grid is None:
        raise ToolkitError(f"The grid of {kernel.name} is not known for this config. Inspect it with that config.")
    source, lines = KernelSource(kernel.module, kernel.function), kernel.module.split("\n")
    decorator = source.decorator
    del lines[decorator.lineno - 1 : decorator.end_lineno]
    unused = re.compile(r"triton_helpers\.set_driver_to_gpu\(\)|from torch\._inductor\.runtime\.hints import")
    body = "\n".join(line for line in lines if not unused.match(line)).replace(", triton_heuristics", "")
    constants = source.constants
    values = [
        f"        {a.name!r}: {_value(kernel, a.name, constants)},"
        for a in kernel.arguments
        if a.name not in kernel.config
    ]
    config = {**kernel.config, **({"launch_cooperative_grid": True} if "cooperative" in kernel.kind else {})}
    main = _MAIN.format(grid=kernel.grid, config=config, arguments="\n".join(values), function=kernel.function)
    return f"import torch\n{body.strip()}\n\n{main}"


def _value(kernel: KernelRecord, name: str, constants: dict[str, str]) -> str:
    argument = next(a for a in kernel.arguments if a.name == name)
    if name in constants:
        return constants[name]
    if argument.role == "descriptor":
        raise ToolkitError(f"{kernel.name} takes the TMA descriptor {name}, which a script cannot make up.")
    if argument.role in ("pointer", "workspace"):
        dtype = f"torch.{DTYPES[argument.type.lstrip('*k')]}"
        if argument.role == "workspace":
            return f"torch.zeros({argument.elements}, dtype={dtype}, device=device)"
        return f"tensor({argument.elements}, {dtype}, device{'' if argument.divisible_by_16 else ', offset=1'})"
    if name in kernel.sizes:
        return str(kernel.sizes[name])
    try:
        return repr(ast.literal_eval(argument.value))
    except (ValueError, SyntaxError):
        return "1.0" if argument.type.startswith(("fp", "bf")) else "1"
