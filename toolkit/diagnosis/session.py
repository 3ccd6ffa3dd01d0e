"""One call of `tk.accuracy`: where it runs, and from what was found to the record."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from toolkit import machine
from toolkit._seam.triton.interpreter import binding
from toolkit.compiler.call import Call, output_tensors
from toolkit.compiler.callables import name_of, split
from toolkit.compiler.compiling import Observer, compile, default_target, plan_for_tool
from toolkit.compiler.places import FakeGpu, OwnDevice, Where
from toolkit.diagnosis import eager, judging
from toolkit.diagnosis.observer import AccuracyObserver
from toolkit.diagnosis.report import Script
from toolkit.diagnosis.reproducer import Failure, Shrinker
from toolkit.emulator.configs import quick_config
from toolkit.emulator.observer import Launches
from toolkit.errors import NOTHING_COMPILED, ToolkitError
from toolkit.numerics import rounding
from toolkit.records.accuracy import AccuracyRecord, Culprit, ResultError
from toolkit.records.target import lookup


class Session:
    """`target` is what `tk.inspect` takes for the same kernels."""

    def __init__(
        self,
        call: Call,
        target: Any,
        options: Mapping[str, Any] | None,
        dynamic: bool | None,
        max_elements: float | None,
    ) -> None:
        original, own = split(call.fn)
        self.call, self.plain, self.plan = call, replace(call, fn=original), plan_for_tool(call.fn, options, dynamic)
        devices = sorted({tensor.device for tensor in self.plain.tensors}, key=str)
        if foreign := {device.type for device in devices} - {"cpu", "cuda"}:
            raise ToolkitError(f"tk.accuracy needs values on the CPU or a GPU, not {min(foreign)} tensors. Move them.")
        gpu = next((device for device in devices if device.type == "cuda"), None)
        on_cpu = isinstance(target, str) and target.lower() == "cpu"
        if on_cpu and gpu:
            raise ToolkitError('target="cpu" checks C++ on CPU tensors. Move them, or leave target= out.')
        self.emulated = not on_cpu and (target is not None or gpu is None)
        self.device = gpu if gpu and not self.emulated else torch.device("cpu")
        self.target: Any = (default_target(call.fn) if target is None else lookup(target)) if self.emulated else target
        self.limit = eager.WorkLimit(max_elements or eager.MAX_ELEMENTS, call.backward) if self.emulated else None
        self.observer = AccuracyObserver(own.then(self.plan), self.device, call.backward)
        self.findings = self.observer.findings

    def run(self) -> tuple[AccuracyRecord, Script]:
        where: Where = OwnDevice(self.device)
        observers: list[Observer] = [self.observer]
        if limit := self.limit:

            def emulate(launch: binding.BoundLaunch) -> None:
                limit.count_programs(launch)
                self.observer.emulate(launch)

            where = FakeGpu(self.target)
            observers.append(
                Launches(lambda k, args: emulate(binding.of_generated(k, quick_config(k, args), args)), emulate)
            )
        return compile(self.call, self.plan, where, observers, self._work)

    def _work(self, compiled: Any) -> tuple[AccuracyRecord, Script]:
        def run(*args: Any, **kwargs: Any) -> Any:
            outputs = compiled(*args, **kwargs)
            self.findings.note_returned(output_tensors(outputs))
            return outputs

        expected = ours = None
        try:
            expected = eager.expected_outcome(self.plain, self.device, self.limit)
        except (ToolkitError, torch.OutOfMemoryError):
            raise
        except Exception:
            pass  # flex attention and cond have no eager form; any other error comes again below
        self.observer.active = True
        try:
            ours = eager.outcome(self.plain, run)
        except Exception as error:
            if not self.findings.failures:
                raise
            self.findings.gaps.append(f"The step ended early, after the culprit: {str(error).splitlines()[0]:.200}")
        finally:
            self.observer.active = False
        if not self.observer.frames:
            raise ToolkitError(NOTHING_COMPILED)
        results = self._result_errors()
        culprits, script = self._culprits()
        if ours and any(judging.nonfinite(tensor) for tensors in ours.values() for tensor in tensors):
            culprits += self.findings.nonfinite[:1]
        errors = (a.relative + b.relative for what, a, b in self.findings.results if what != "gradients")
        worst = max(errors, default=0)
        if ours and expected and not culprits and (culprit := eager.culprit(ours, expected, results, worst)):
            culprits.append(culprit)
        gpu = self.target if self.emulated else machine.target_of(self.device) if self.device.type == "cuda" else None
        platform = machine.current_platform(gpu.name if gpu else "CPU")
        found = tuple(self.findings.rows), tuple(culprits), results, tuple(self.findings.gaps)
        return AccuracyRecord(name_of(self.call.fn), platform, self.emulated, *found), script

    def _culprits(self) -> tuple[list[Culprit], Script]:
        """Faults before differences in rounding. The first is shrunk, which may find it a closer line."""
        failures: list[Failure] = sorted(self.findings.failures, key=lambda failure: failure.culprit.kind != "wrong")
        culprits, script = [failure.culprit for failure in failures], Script()
        if failures and failures[0].part:
            traced_on = "cuda" if self.emulated else self.device.type
            with torch.no_grad(), torch.autocast(traced_on, enabled=False):
                culprits[0], script = Shrinker(failures[0], self.observer.plan.options, traced_on).shrink()
            if (row := culprits[0].row) is not None:
                self.findings.rows[row] = replace(
                    self.findings.rows[row], place=culprits[0].place, module=culprits[0].module
                )
        return [self._with_advice(culprit) for culprit in culprits], script

    def _with_advice(self, culprit: Culprit) -> Culprit:
        if culprit.options.items() <= self.observer.plan.options.items():
            return replace(culprit, options={})
        advice = f"Compile with options={culprit.options} to round as eager does."
        return replace(culprit, message=f"{culprit.message} {advice}")

    def _result_errors(self) -> tuple[ResultError, ...]:
        """The worst output, and the gradients.

        All gradients count as one, and all mutated arguments as one output: some, such as a running mean, are zero but
        for rounding.
        """

        def of(what: str) -> list[Any]:
            return [each[1:] for each in self.findings.results if each[0] == what]

        def as_one(results: list[Any]) -> list[Any]:
            return [[sum(side, rounding.Distance()) for side in zip(*results, strict=True)]] if results else []

        found = []
        kinds = {"outputs": of("outputs") + as_one(of("arguments")), "gradients": as_one(of("gradients"))}
        for what, results in kinds.items():
            if results:
                ours, theirs = max(results, key=lambda each: each[0].relative)
                unit = max(map(rounding.unit, self.findings.dtypes))
                found.append(ResultError(what, ours.relative, theirs.relative, unit))
        return tuple(found)
