"""A call's floor, which is its time at a GPU's full rates, and the time that it is estimated to take."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from toolkit.records.target import DeviceProperties, Target
from toolkit.records.work import Work

# Dense FLOPs a clock of one multiprocessor, from the vendors' datasheets: 16-bit tensor cores, float32, float64.
_FLOPS_A_CLOCK: dict[int | str, tuple[int, int, int]] = {
    75: (1024, 128, 4),
    80: (2048, 128, 128),
    90: (4096, 256, 256),
    100: (8192, 256, 128),
    103: (8192, 256, 4),
    "gfx90a": (1024, 256, 256),
    "gfx942": (2048, 256, 256),
    "gfx950": (4096, 256, 128),
}
_OTHER_ARCHITECTURE = (1024, 256, 4)
# The shares of those peaks that a large copy and a large bf16 matmul reach on an H100 and an H200.
_COPY_SHARE, _MATMUL_SHARE = 0.89, 0.74

# By kind and form: the shares of the copy rate and of the matmul rate that a large call reaches.
# docs/profiling.md says where each comes from.
EFFICIENCIES: dict[tuple[str, str], tuple[float, float]] = {
    ("pointwise", ""): (0.86, 1),
    ("copy", ""): (0.86, 1),
    ("reduction", ""): (0.66, 1),
    ("scatter", ""): (0.4, 1),
    ("other", ""): (0.5, 1),
    ("matmul", ""): (0.92, 1),
    ("matmul", "misaligned"): (0.24, 0.18),
    ("convolution", ""): (0.64, 0.75),
    ("convolution", "few channels"): (0.12, 0.03),
    ("convolution", "depthwise"): (0.95, 0.29),
    ("convolution", "depthwise backward"): (0.36, 0.19),
    ("attention", ""): (0.7, 0.4),
    ("attention", "flash"): (0.37, 0.34),
    ("attention", "cudnn"): (0.44, 0.68),
    ("attention", "cudnn with a mask"): (0.7, 0.3),
    ("attention", "efficient"): (0.7, 0.15),
    ("attention", "efficient with a mask"): (1, 0.11),
}
LAUNCH_US = 2.0  # what the smallest kernel takes on the GPU
_TRANSFER_BYTES_PER_US = 25_000  # PCIe 4.0 x16


@dataclass(frozen=True)
class Rates:
    """What a large copy (bytes read plus written) and a large matmul reach, the latter by precision."""

    bytes_per_us: float
    flops_per_us: dict[str, float]

    def matmul(self, precision: str) -> float:
        """Tensor cores do 8-bit types at twice the 16-bit rate, and TF32 at half of it."""
        scale = 2 if "8" in precision else 0.5 if precision == "tf32" else 1
        return self.flops_per_us.get(precision) or scale * self.flops_per_us["bf16"]

    def floor_us(self, work: Work) -> float:
        return max(self._memory_us(work), work.flops / self.matmul(work.precision))

    def estimate_us(self, work: Work) -> float:
        """Memory and arithmetic overlap in part, so a call near the roofline's ridge is slower than either alone."""
        memory, arithmetic = EFFICIENCIES.get((work.kind, work.form)) or EFFICIENCIES.get((work.kind, ""), (1, 1))
        return LAUNCH_US + math.hypot(self._memory_us(work) / memory, self.arithmetic_us(work) / arithmetic)

    def arithmetic_us(self, work: Work) -> float:
        """A depthwise convolution has no matrix product for the tensor cores."""
        return work.flops / self.matmul("f32" if work.form.startswith("depthwise") else work.precision)

    def _memory_us(self, work: Work) -> float:
        return work.bytes / (_TRANSFER_BYTES_PER_US if work.kind == "transfer" else self.bytes_per_us)


def rates_of(target: Target, on_guess: Callable[[str], None] = lambda guess: None) -> Rates:
    """From a GPU's clocks. One that is not built in borrows them, and `on_guess` is told."""
    gpu = DeviceProperties(target, on_guess)
    peak_bytes_per_us = 2 * gpu.memory_clock_rate / 1e3 * gpu.memory_bus_width / 8
    clocks_per_us = target.sms * gpu.clock_rate / 1e3
    peaks = zip(("bf16", "f32", "f64"), _FLOPS_A_CLOCK.get(target.arch, _OTHER_ARCHITECTURE), strict=True)
    return Rates(_COPY_SHARE * peak_bytes_per_us, {name: _MATMUL_SHARE * clocks_per_us * n for name, n in peaks})
