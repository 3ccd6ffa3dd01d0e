"""A compiled function that launches a tuning's winners."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from toolkit._seam.driver import Launcher
from toolkit._seam.inspect.compiling import check_options
from toolkit._seam.tuning import templates
from toolkit._seam.tuning.code_shapes import CODE_SHAPES
from toolkit._seam.tuning.graphs import Slot, Steering, Subject
from toolkit._seam.tuning.programs import GeneratedProgram
from toolkit.autotune import launch_spaces
from toolkit.autotune.generated_tasks import variant_program
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.machine import current_platform
from toolkit.records.tuning import DEFAULT, Config, KernelTuning, Pin, PinReport, TuningRecord, Value

# A file may set switches and numbers. Other options can name programs or hold code, so they come from the caller alone.
_TEXT_OPTIONS = ("max_autotune_gemm_backends", "max_autotune_conv_backends", "max_autotune_gemm_search_space")
_SEARCHING = ("max_autotune", "max_autotune_gemm")

Picks = dict[tuple[int, int, int], Config]  # what max-autotune chose for each matmul's (M, N, K)


def storable_options(options: dict[str, Any]) -> dict[str, Value]:
    return {
        name: value for name, value in options.items() if type(value) in (bool, int, float) or name in _TEXT_OPTIONS
    }


def mismatch(record: TuningRecord) -> str:
    """Why a tuning says nothing about this machine's current card; "" if it does."""
    here = current_platform(torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU")
    return "" if here == record.platform else f"it was made on {record.platform}, and this is {here}"


def warn(message: str) -> None:
    warnings.warn(message, ToolkitWarning, stacklevel=4)


def searches(options: Mapping[str, Any]) -> bool:
    """Whether Inductor times templates under these options."""
    return any(options.get(name) for name in _SEARCHING)


def picks_of(kernels: Iterable[KernelTuning]) -> Picks:
    return {kernel.matmul: kernel.default for kernel in kernels if kernel.matmul and kernel.default}


def shaped(subject: Subject, code_shape: str, picks: Picks | None = None) -> tuple[Subject, Callable[[], Any] | None]:
    """The subject with a code shape's options, and the shape's heuristics. With `picks`, templates are not searched."""
    choices = None
    if code_shape != DEFAULT:
        if code_shape not in CODE_SHAPES:
            raise ToolkitError(
                f"This tuning uses the code shape {code_shape!r:.40}, which is unknown. Upgrade the toolkit."
            )
        shape = CODE_SHAPES[code_shape]
        subject, choices = replace(subject, options=subject.options | shape.options), shape.choices
    return subject, choices if picks is None else templates.settled_choices(picks, choices)


class Pinner:
    """Points slots at winners. A winner is built at its first launch, when the right card is current."""

    def __init__(self, record: TuningRecord) -> None:
        self.record = record
        self._kernels = {kernel.key: kernel for kernel in record.kernels}
        self._pins: dict[Slot, Pin] = {}
        self._launchers: dict[tuple[str, int], Launcher] = {}

    def report(self) -> PinReport:
        """Which kernels launch a winner, of those compiled so far. One that was compiled twice shows once."""
        distinct = {(slot.program.outline().key, repr(pin)): pin for slot, pin in self._pins.items()}
        return PinReport(tuple(distinct.values()))

    def pin(self, slots: Sequence[Slot], quiet: bool = False) -> None:
        strangers = []
        for slot in slots:
            kernel = self._kernels.get(slot.program.outline().key)
            if kernel and kernel.winner:
                self._pins[slot] = Pin(slot.program.name, kernel.winner.variant, kernel.winner.config)
                slot.run = partial(self._first_launch, slot, kernel)
                slot.winner = partial(self._usable_winner, slot, kernel)
                continue
            untuned = kernel is not None or (slot.direction == "backward" and not self.record.backward)
            self._leave(slot, "it was not tuned" if untuned else "it is not in the tuning")
            strangers += [] if untuned else [slot.program.name]
        if strangers and not quiet:
            warn(
                f"{len(strangers)} of this graph's {len(slots)} kernels, such as {strangers[0]:.60}, are not in the "
                "tuning, and run with Inductor's defaults. The function, a shape, a dtype or the grad mode differs."
            )

    def _leave(self, slot: Slot, reason: str) -> None:
        self._pins[slot] = Pin(slot.program.name, DEFAULT, None, reason)
        slot.run, slot.winner = slot.default, lambda: None

    def _first_launch(self, slot: Slot, kernel: KernelTuning, *args: Any, **kwargs: Any) -> object:
        key = kernel.key, torch.cuda.current_device()
        try:
            if key not in self._launchers:
                self._launchers[key] = self._build(slot, kernel)
            slot.run = self._launchers[key]
        except Exception as error:
            self._leave(slot, str(error)[:300])
            warn(f"The winner for {slot.program.name:.60} is not used, and Inductor's default is: {error!s:.300}")
        return slot.run(*args, **kwargs)

    def _build(self, slot: Slot, kernel: KernelTuning) -> Launcher:
        program, config = self._winner(slot, kernel)
        return program.launcher(config, program.compile(config))

    def _usable_winner(self, slot: Slot, kernel: KernelTuning) -> tuple[GeneratedProgram, Config] | None:
        try:
            return self._winner(slot, kernel)
        except ToolkitError:
            return None

    def _winner(self, slot: Slot, kernel: KernelTuning) -> tuple[GeneratedProgram, Config]:
        assert kernel.winner is not None
        program, config = variant_program(slot.program, kernel.winner.variant), kernel.winner.config
        if kernel.winning_key not in ("", program.outline().key):
            warn(
                f"The rewrite {kernel.winner.variant:.80} has changed since the tuning. Tune again to have it checked."
            )
        if reason := mismatch(self.record) or launch_spaces.illegal(program.outline(), config):
            raise ToolkitError(reason)
        return program, config


def with_report(compiled: Any, report: Callable[[], PinReport]) -> Callable[..., Any]:
    vars(compiled)["pinned"] = report  # a compiled module would pass a setattr on to the user's
    return compiled


def apply(record: TuningRecord, fn: Any, options: Any = None) -> Callable[..., Any]:
    """`fn` compiled as it was when tuned, with the winners pinned."""
    subject = Subject.of(fn)
    problem = mismatch(record)
    saved = {} if problem else check_options(storable_options(record.options))
    options = saved | subject.options | check_options(options)
    subject = replace(subject, options=options, dynamic=record.dynamic if subject.dynamic is None else subject.dynamic)
    if problem:
        warn(f"This tuning is not applied, and Inductor's defaults are used: {problem}. Tune again here.")
        pins: list[Pin] = []
        steering = Steering(
            subject, lambda slots: pins.extend(Pin(s.program.name, DEFAULT, None, problem) for s in slots)
        )
        return with_report(steering.compile(), lambda: PinReport(tuple(pins)))
    pinner = Pinner(record)
    tuned, choices = shaped(subject, record.code_shape, picks_of(record.used) if searches(record.options) else None)
    return with_report(Steering(tuned, pinner.pin, choices=choices, given=subject).compile(), pinner.report)
