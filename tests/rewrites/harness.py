"""Compile programs for an H100 in one child, and run their kernels' variants in the emulator, or on a GPU."""

import functools
import traceback
import warnings
from dataclasses import dataclass, field

import pytest
import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from tests.support import on_target
from toolkit._seam.inductor import autotuners
from toolkit.autotune import rewrites
from toolkit.emulator.launching import run_generated
from toolkit.errors import ToolkitWarning
from toolkit.kernels.generated import generated_kernel

LOOPED = {"triton.persistent_reductions": False}
POISON = 77


@dataclass(frozen=True)
class Case:
    """`wanted` names the rewrites that must be offered for the program, and `unwanted` those that must not."""

    fn: object
    args: tuple
    wanted: str = ""
    unwanted: str = ""
    options: dict = field(default_factory=dict)
    dynamic: bool = False
    approximate: bool = False
    more_args: tuple = ()


@dataclass(frozen=True)
class Outcome:
    """Inductor's own kernels give the outcome that has no `names`."""

    names: tuple
    config: dict
    args: tuple
    outputs: list


load = functools.cache(autotuners.load)


def run_all(cases):
    """For each case, the outcomes of Inductor's kernels and of each variant of each, or the text of an error."""
    launcher = _Launcher(run_generated, _emulate_variant)

    def work():
        warnings.simplefilter("error", ToolkitWarning)
        results = {}
        for name, case in cases.items():
            try:
                results[name] = list(_outcomes(case, launcher, "cpu"))
            except Exception:
                results[name] = traceback.format_exc(limit=-3)
        return results

    return on_target("h100", work, on_launch=launcher)


def in_batches(cases, request, test):
    """A function from the name of one of `test`'s cases to its outcomes in the emulator."""
    chosen = [item.callspec.id for item in request.session.items if getattr(item, "function", None) is test]
    known = {}

    def outcomes(name):
        """A child costs a second to start, so each runs a few cases: not all, which another worker may be given."""
        if name not in known:
            known.update(run_all({each: cases[each] for each in chosen[chosen.index(name) :][:8]}))
        assert not isinstance(known[name], str), known[name]
        return known[name]

    return outcomes


def run_on_gpu(case):
    """The outcomes of one case on the current GPU."""
    run = CachingAutotuner.run
    launcher = _Launcher(lambda kernel, args: run(kernel, *args, stream=_stream()), _launch_variant)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CachingAutotuner, "run", lambda kernel, *args, **_: launcher(kernel, args))
        return list(_outcomes(case, launcher, "cuda"))


def eager(case, args):
    """The program's outputs in eager float64."""
    return _listed(case.fn(*[arg.double() if arg.is_floating_point() else arg.clone() for arg in args]))


def capture(cases):
    """For each case, the (source, name) of its kernels. Nothing runs."""
    seen = []

    def work():
        sources = {}
        for name, case in cases.items():
            _compiled(case)(*case.args)
            sources[name], seen[:] = list(seen), []
        return sources

    def note(kernel, args):
        seen.append((autotuners.module_source(kernel), autotuners.name_of(kernel)))

    return on_target("h100", work, on_launch=note, inputs=[case.args for case in cases.values()])


def _compiled(case):
    torch.compiler.reset()
    return torch.compile(case.fn, dynamic=case.dynamic, options={"split_reductions": False, **case.options})


def _listed(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def _outcomes(case, launcher, device):
    compiled = _compiled(case)

    def call(args):
        copies = [torch.empty_strided(a.shape, a.stride(), dtype=a.dtype, device=device).copy_(a) for a in args]
        return [output.cpu() for output in _listed(compiled(*copies))]

    launcher.seen, launcher.chosen = {}, None
    yield Outcome((), {}, case.args, call(case.args))
    for name, source in list(launcher.seen.items()):
        for number, variant in enumerate(rewrites.variants(source, name, case.approximate)):
            configs = [variant.seeds[number % len(variant.seeds)]]
            if number == 0 or set(variant.names) & set(case.wanted.split()):
                configs.append(_other_config(variant))
            for config in configs:
                launcher.chosen = source, variant, config
                for args in (case.args, *case.more_args):
                    yield Outcome(variant.names, config, args, call(args))


def _other_config(variant):
    """Several rows a program and several turns a row, unlike most seeds."""
    config = dict(variant.seeds[0])
    for key, value in {"XBLOCK": 4 if "r0_numel" in variant.source else 256, "R0_BLOCK": 32}.items():
        if key in config and "RSPLIT_SIZE" not in config:
            allowed = variant.axes.get(key, (value,))
            config[key] = min(allowed, key=lambda other, value=value: abs(other - value))
    return config


def _stream():
    return torch.cuda.current_stream().cuda_stream


def _emulate_variant(source, name, config, args):
    run_generated(load(source, name), args, config)


def _launch_variant(source, name, config, args):
    generated_kernel(source, name).launcher(config, torch.cuda.current_device())(*args, stream=_stream())


class _Launcher:
    seen, chosen = {}, None

    def __init__(self, run_kernel, run_variant):
        self.run_kernel, self.run_variant = run_kernel, run_variant

    def __call__(self, kernel, args):
        source, name = autotuners.module_source(kernel), autotuners.name_of(kernel)
        self.seen[name] = source
        for parameter, arg in zip(kernel.triton_meta["signature"], args, strict=False):
            if parameter.startswith("out_ptr") and parameter not in kernel.mutated_arg_names:
                arg.fill_(POISON)
        if self.chosen and source == self.chosen[0]:
            self.run_variant(self.chosen[1].source, name, self.chosen[2], args)
        else:
            self.run_kernel(kernel, args)
