"""Every function in Triton's libdevice table: against mpmath here, and against the GPU where there is one."""

import importlib.util
import inspect
import re

import mpmath
import numpy as np
import pytest
import torch
from triton.language.extra.cuda import libdevice as table

from toolkit.emulator import libdevice
from toolkit.emulator.launching import run_jit

DTYPES = {"fp32": "float32", "fp64": "float64", "int1": "int32"}


def entries():
    """(symbol, argument types, result type), read from Triton's own table."""
    text = re.sub(r'core\.dtype\("(\w+)"\)', r"\1", " ".join(inspect.getsource(table).split()))
    found = re.findall(r'\(([\w, ]+)\): \("(__nv_\w+)", (\w+)\)', text)
    return [(symbol, re.findall(r"\w+", kinds), result) for kinds, symbol, result in found]


def arguments(kinds):
    rng = np.random.default_rng(0)
    floats = [np.concatenate([rng.uniform(-1, 1, 20), rng.normal(size=8) * 6, [0, 2.5, -3, 0.5]]) for _ in kinds]
    return [
        (x if kind[0] == "f" else rng.integers(0, 6, 32) ** 2 * (1 if "fp" in "".join(kinds) else -99991)).astype(
            DTYPES.get(kind, kind.lstrip("u"))
        )
        for kind, x in zip(kinds, floats, strict=True)
    ]


@pytest.mark.contract
def test_every_function_is_there():
    assert len(entries()) > 300
    for symbol, kinds, result in entries():
        dtype = np.dtype(DTYPES.get(result, result.lstrip("u")))
        with np.errstate(all="ignore"):
            values = libdevice.call(symbol, [x[:2] for x in arguments(kinds)], dtype)
        assert (values.shape, values.dtype) == ((2,), dtype), symbol


SAME_NAMES = "asin atanh cbrt cosh cospi erfc erfinv expm1 log1p sinpi tan"
TRUTH = {
    **{name: getattr(mpmath, name) for name in SAME_NAMES.split()},
    **{"tgamma": mpmath.gamma, "lgamma": mpmath.loggamma, "normcdf": mpmath.ncdf, "exp10": lambda x: 10**x},
    **{"erfcinv": lambda x: mpmath.erfinv(1 - x), "erfcx": lambda x: mpmath.exp(x * x) * mpmath.erfc(x)},
    **{"cyl_bessel_i1": lambda x: mpmath.besseli(1, x), "rcbrt": lambda x: 1 / mpmath.cbrt(x)},
}


@pytest.mark.parametrize("name", TRUTH)
def test_float32_functions_are_correctly_rounded(name):
    x = np.linspace(0.01, 0.99, 23, dtype=np.float32)
    with mpmath.workdps(30):
        expected = np.array([float(TRUTH[name](mpmath.mpf(float(each)))) for each in x], np.float32)
    assert libdevice.call(f"__nv_{name}f", [x], x.dtype).tolist() == expected.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(4))
def test_the_gpu_agrees(part, tmp_path):
    lines, tensors, results = [], [], {}
    for symbol, kinds, result in entries()[part::4]:
        names = [f"p{len(tensors) + k}" for k in range(len(kinds) + 1)]
        tensors += map(torch.from_numpy, arguments(kinds))
        results[symbol] = len(tensors)
        tensors.append(torch.zeros(32, dtype=getattr(torch, DTYPES.get(result, result.lstrip("u")))))
        loads = ", ".join(
            f"tl.load({name} + i).to(tl.dtype({kind!r}))" for name, kind in zip(names, kinds, strict=False)
        )
        lines.append(f"tl.store({names[-1]} + i, f{len(lines)}({loads}))")
    head = ["import triton", "import triton.language as tl"]
    for n, (symbol, kinds, result) in enumerate(entries()[part::4]):
        key = "".join(f"tl.dtype({kind!r}), " for kind in kinds)
        overloads = f"{{({key}): ({symbol!r}, tl.dtype({result!r}))}}"
        call = f"tl.core.extern_elementwise('', '', list(xs), {overloads}, True, _semantic=_semantic)"
        head += ["@tl.core.extern", f"def f{n}(*xs, _semantic=None):", f"    return {call}"]
    body = "\n    ".join(["i = tl.arange(0, 32)", *lines])
    body = re.sub(r"tl\.dtype\('(\w+)'\)", lambda match: f"tl.{DTYPES.get(match[1], match[1])}", body)
    parameters = ", ".join(f"p{k}" for k in range(len(tensors)))
    (path := tmp_path / "all.py").write_text(
        "\n".join([*head, "@triton.jit", f"def every({parameters}):", f"    {body}\n"])
    )
    spec = importlib.util.spec_from_file_location("every", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    on_gpu = [tensor.cuda() for tensor in tensors]
    module.every[(1,)](*on_gpu, num_warps=1)
    run_jit(module.every, (1,), *tensors)

    def differences(symbol, ours, theirs):
        loose = 1e-4 if "fast_" in symbol or "rcp64h" in symbol else 1e-5 if ours.itemsize == 4 else 1e-11
        exact = not ours.is_floating_point() or (re.search(r"_r[nzdu]$|_as_", symbol) and "rsqrt" not in symbol)
        wrong = ~torch.isclose(ours, theirs, *((0, 0) if exact else (loose, loose)), equal_nan=True)
        if symbol in ("__nv_jn", "__nv_jnf"):  # at zero the GPU's recurrence gives NaN, and the true value is 0
            wrong &= ~(theirs.isnan() & (ours == 0))
        return [(symbol, i, ours[i].item(), theirs[i].item()) for i in wrong.nonzero().flatten().tolist()]

    found = [each for symbol, k in results.items() for each in differences(symbol, tensors[k], on_gpu[k].cpu())]
    assert not found, str(found)
