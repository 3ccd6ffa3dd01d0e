"""The whole tuner with no GPU: values come from the emulator, and times from a landscape recorded on an H200.

These times are test input. Nothing in the package can reach them.
"""

from concurrent.futures import Future
from functools import cache, partial

import torch

import toolkit as tk
from tests.support import on_target
from toolkit.autotune import session
from toolkit.autotune.executors import LocalWorkers
from toolkit.autotune.measure.gpu import Gpu, LaunchTimedOut
from toolkit.autotune.measure.timers import Timer
from toolkit.autotune.measure.worker import Worker
from toolkit.benchmarks.strategies import landscapes
from toolkit.emulator.launching import run_generated, run_jit
from toolkit.kernels.generated import GeneratedKernel
from toolkit.records.timing import Timing
from toolkit.triton_configs import config_dict


@cache
def recorded_times(workload):
    """µs by (XBLOCK, num_warps), at the best of the other settings."""
    times = {}
    for trial in landscapes()[workload].kernels[0].trials:
        if trial.median_us:
            key = trial.config["XBLOCK"], trial.config["num_warps"]
            times[key] = min(trial.median_us, times.get(key, trial.median_us))
    return times


class EmulatedGpu(Gpu):
    """`after_launch(source, config, tensors)` may spoil what a launch wrote, or raise. `speedup(source)` scales a time.

    `launches` lists the configs that ran outside the timing worker, which is to say in the user's function.
    """

    def __init__(self, workload, after_launch=lambda source, config, tensors: None, speedup=lambda source: 1):
        super().__init__(torch.device("cpu"))
        self.times, self.after_launch, self.speedup = recorded_times(workload), after_launch, speedup
        self.in_worker, self.launches = False, []
        self._elapsed_us, self._is_timing = 0.0, False

    def of(self, tensors):
        return self

    def on_launch(self, kernel, args):
        config = config_dict(kernel.configs[0])
        self._launch(GeneratedKernel.of(kernel).text, config, args, partial(run_generated, kernel, args))

    def load(self, candidate):
        program, config = candidate.program, candidate.config
        if isinstance(program, GeneratedKernel):
            return partial(program.fixed(config).run, stream=0)

        def launch(*tensors):
            rest = iter(tensors)
            given = {k: next(rest) if hasattr(v, "misalignment") else v for k, v in program.arguments.items()}
            run = partial(run_jit, program.copy.build(), program.grid, **given, **config)
            self._launch(program.copy.source, {"XBLOCK": config["BLOCK"], "num_warps": 4, **config}, tensors, run)

        return launch

    def _launch(self, source, config, args, run):
        recorded = self.times.get((config["XBLOCK"], config["num_warps"]), max(self.times.values()))
        self._elapsed_us += recorded / self.speedup(source)
        if not self._is_timing:
            run()
            self.launches += [] if self.in_worker else [config]
            self.after_launch(source, config, [arg for arg in args if isinstance(arg, torch.Tensor)])

    def run(self, launch, timeout_s):
        before = self._elapsed_us
        launch()
        if self._elapsed_us - before > 1e6 * timeout_s:
            raise LaunchTimedOut(f"still running after {timeout_s:g} s (timeout_s)")
        return self._elapsed_us - before

    def time_launches(self, launches, rounds, before):
        self._is_timing = True
        try:
            return [Timing.of([self.run(launch, float("inf"))] * rounds) for launch in launches]
        finally:
            self._is_timing = False

    def time_functions(self, calls, before, duration_us=None):
        return self.time_launches(calls, 5, before)

    def time_steps(self, calls, before):
        return self.time_functions(calls, before)

    def stopwatch(self, launch):
        time_us = self.run(launch, float("inf"))
        return lambda: time_us

    def host_us(self, call, before):
        return 0.0

    def allocated_bytes(self):
        return 0

    def peak_bytes(self, call):
        return 0

    def copy_bytes_per_us(self):
        return None


class _InThisThread(Timer):
    """A timing worker, and the executor that has it."""

    device = None

    def __init__(self, gpu):
        self.gpu, self.worker = gpu, Worker(gpu)
        super().__init__(self)

    def start(self, home):
        return LocalWorkers(2, [self])

    def call(self, *request):
        self.gpu.in_worker = True
        try:
            return self.worker(request)
        finally:
            self.gpu.in_worker = False

    def close(self):
        pass

    def _submit(self, work):
        (future := Future()).set_result(work())
        return future


def with_emulated_gpu(gpu, work):
    """`work(tune)` in a child on a fake H200, where `tune` is `tk.tune` on `gpu`."""

    def tune(*args, **settings):
        settings = {"store": False, "progress": False, "budget_s": 300, **settings}
        return tk.tune(*args, executor=_InThisThread(gpu), **settings)

    def in_child():
        session.Gpu = gpu
        return work(tune)

    return on_target("h200", in_child, on_launch=gpu.on_launch)
