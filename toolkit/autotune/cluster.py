"""Trials on a Ray cluster. Every node needs the same toolkit, torch and Triton."""

import contextlib
import logging
import os
import signal
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from toolkit.autotune.executors import Workers
from toolkit.autotune.jobs import Launchable, Outcome
from toolkit.autotune.measure import compiling
from toolkit.autotune.measure.timers import LocalLink, Timer
from toolkit.errors import ToolkitError
from toolkit.machine import current_platform, require
from toolkit.records.machine import Platform

_ACTOR_START_S = 90


@dataclass(frozen=True)
class RayExecutor:
    """The cluster that Ray is connected to, or the one at `address` or $RAY_ADDRESS; else one started here.

    Compilations are Ray tasks, and run again elsewhere if their node dies. The arguments' GPU times, helped by up to
    `gpus` GPUs of other machines: by default all that are free and of the same model.

    >>> tk.tune(fn, x, executor=RayExecutor("auto"))
    """

    address: str | None = None
    gpus: int | None = None

    def start(self, home: torch.device | None) -> Workers:
        require('executor="ray"', "ray")
        import ray

        started = not ray.is_initialized()
        if started:
            _connect(self.address or os.environ.get("RAY_ADDRESS"))
        return _RayWorkers(home, self.gpus, started)


def _connect(address: str | None) -> None:
    import ray

    cluster = {"address": address} if address else {"address": "local", "include_dashboard": False, "num_gpus": 0}
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(**cluster, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise ToolkitError(f"Ray cannot reach {address!r}: {error!s:.200} Check the address.") from None
    finally:
        # Ray replaces the handler, with which a training job saves its checkpoint before it is preempted.
        if on_terminate is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)


def _build(candidate: Launchable, expected: Platform) -> Outcome:
    if (here := current_platform(expected.card)) != expected:
        raise ToolkitError(
            f"A Ray node has torch {here.torch} and Triton {here.triton}. Install the same on all nodes."
        )
    return compiling.build(candidate, export=True)


class _GpuActor:
    """A Ray actor that owns one GPU, and keeps a timing worker there."""

    def __init__(self) -> None:
        self.link = LocalLink(0)

    def platform(self) -> Platform:
        return current_platform(self.link.call("gpu_name")[0].value)

    def call(self, *request: Any) -> tuple[Outcome, bool]:
        return self.link.call(*request)


class _RayLink:
    device: torch.device | None = None

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def call(self, *request: Any) -> tuple[Outcome, bool]:
        import ray

        try:
            return ray.get(self._actor.call.remote(*request))
        except ray.exceptions.RayError as error:
            raise ToolkitError(f"A Ray node with a GPU is gone: {error!s:.200}") from None

    def close(self, abruptly: bool) -> None:
        import ray

        ray.kill(self._actor)


class _RayWorkers:
    def __init__(self, home: torch.device | None, gpus: int | None, started: bool) -> None:
        import ray

        self._started = started
        self._task = ray.remote(num_cpus=1, max_retries=3)(_build)
        self._running: dict[Future[Outcome], Any] = {}
        self._platform = current_platform("" if home is None else torch.cuda.get_device_name(home))
        self.slots = max(int(ray.cluster_resources().get("CPU", 1)), 1)
        self.timers = [] if home is None else [Timer(LocalLink(home.index)), *self._other_gpus(gpus)]

    def _other_gpus(self, most: int | None) -> list[Timer]:
        """Not this machine's: two workers on one GPU would spoil each other's times."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

        here, actor_class = ray.util.get_node_ip_address(), ray.remote(num_gpus=1, num_cpus=0)(_GpuActor)
        nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeManagerAddress"] != here]
        places = [node["NodeID"] for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))][:most]
        actors = [actor_class.options(scheduling_strategy=OnNode(place, soft=False)).remote() for place in places]
        answers = [actor.platform.remote() for actor in actors]
        if answers:
            ray.wait(answers, num_returns=len(answers), timeout=_ACTOR_START_S)
        timers = []
        for actor, answer in zip(actors, answers, strict=True):
            with contextlib.suppress(ray.exceptions.RayError):
                if ray.get(answer, timeout=0.1) == self._platform:
                    timers.append(Timer(_RayLink(actor)))
                    continue
            ray.kill(actor)
        return timers

    def compile(self, candidate: Launchable) -> "Future[Outcome]":
        import ray

        result: Future[Outcome] = Future()
        self._running[result] = task = self._task.remote(candidate, self._platform)

        def finish(done: "Future[Outcome]") -> None:
            self._running.pop(result, None)
            if (error := done.exception()) is None:
                result.set_result(done.result())
            elif isinstance(error, ray.exceptions.WorkerCrashedError):
                result.set_result(Outcome("compile-error", f"{compiling.COMPILER_CRASHED}, on each of four tries"))
            else:
                reason = str(error).strip().splitlines()[-1][:300]
                result.set_exception(ToolkitError(f"Ray could not compile a trial. {reason}"))

        task.future().add_done_callback(finish)
        return result

    def stop_compiling(self) -> None:
        import ray

        while self._running:
            ray.cancel(self._running.popitem()[1], force=True)

    def close(self) -> None:
        import ray

        self.stop_compiling()
        for timer in self.timers:
            timer.close()
        if self._started:
            self._started = False
            ray.shutdown()
