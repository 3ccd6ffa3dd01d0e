"""A GPU that kernels are generated for, and how many blocks of a kernel fit on it."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from toolkit.errors import ToolkitError

MAX_GRID = (2**31 - 1, 65535, 65535)

KB, MB = 1 << 10, 1 << 20

# What an architecture fixes: threads, blocks and shared memory (KB) of one multiprocessor.
_ARCHITECTURES: dict[int | str, tuple[int, int, int]] = {
    75: (1024, 16, 64),
    80: (2048, 32, 164),
    86: (1536, 16, 100),
    87: (1536, 16, 164),
    89: (1536, 24, 100),
    90: (2048, 32, 228),
    100: (2048, 32, 228),
    103: (2048, 32, 228),
    110: (1536, 24, 228),
    120: (1536, 24, 100),
    121: (1536, 24, 100),
    "gfx90a": (2048, 32, 64),
    "gfx942": (2048, 32, 64),
    "gfx950": (2048, 32, 160),
}
_FIXED_BY_ARCH = ("threads_per_sm", "blocks_per_sm", "shared_bytes_per_sm", "registers_per_sm", "warp_size")

# The peak clock and the memory clock in kHz, and the memory bus in bits, as each GPU's driver reports them.
_CLOCKS = {
    "a100": (1_410_000, 1_593_000, 5120),
    "l4": (2_040_000, 6_251_000, 192),
    "h100": (1_980_000, 2_619_000, 5120),
    "h200": (1_980_000, 3_201_000, 6016),
    "b200": (1_965_000, 3_996_000, 7680),
    "mi300x": (2_100_000, 1_300_000, 8192),
}
_INTEGRATED_ARCHITECTURES = (72, 87, 110, 121)


@dataclass(frozen=True)
class Occupancy:
    """How full one multiprocessor can be. Calculated from resources, not measured. No block fits if `blocks` is 0."""

    blocks: int
    fraction: float
    limited_by: str


@dataclass(frozen=True)
class Target:
    """A GPU. `arch` is a compute capability (90) or an AMD name ("gfx942"); limits left at 0 follow from it.

    >>> Target("RTX 3090", arch=86, sms=82, l2_bytes=6 << 20)
    """

    name: str
    arch: int | str
    sms: int
    l2_bytes: int = 32 * MB
    memory_bytes: int = 24 << 30
    threads_per_sm: int = 0
    blocks_per_sm: int = 0
    shared_bytes_per_sm: int = 0
    registers_per_sm: int = 0
    warp_size: int = 0

    def __post_init__(self) -> None:
        numeric = type(self.arch) is int and 70 <= self.arch < 1000
        if not numeric and not (isinstance(self.arch, str) and re.fullmatch(r"gfx\d{1,2}\d[0-9a-f]", self.arch)):
            raise ValueError(f"arch is {self.arch!r:.40}, not a compute capability such as 90 or a name like 'gfx942'")
        if not isinstance(self.name, str):
            raise ValueError("name must be text")
        threads, blocks, shared_kb = _ARCHITECTURES.get(self.arch, (0, 16, 0))
        implied = {
            "threads_per_sm": threads,
            "blocks_per_sm": blocks,
            "shared_bytes_per_sm": shared_kb * KB,
            "registers_per_sm": 131072 if self.is_amd else 65536,
            "warp_size": 64 if str(self.arch).startswith("gfx9") else 32,
        }
        for field in fields(self)[2:]:
            value = getattr(self, field.name) or implied.get(field.name)
            if type(value) is not int or not 0 < value < 1 << 50:
                raise ValueError(f"{field.name} must be given as a positive integer for arch {self.arch}")
            object.__setattr__(self, field.name, value)

    @property
    def is_amd(self) -> bool:
        return isinstance(self.arch, str)

    @property
    def capability(self) -> tuple[int, int]:
        """(major, minor), as torch reports them."""
        if isinstance(self.arch, str):
            return int(self.arch[3:-2]), int(self.arch[-2])
        return divmod(self.arch, 10)

    @property
    def shared_bytes_per_block(self) -> int:
        """The most that one block may ask for."""
        return self.shared_bytes_per_sm - self._reserved_shared_bytes

    @property
    def _reserved_shared_bytes(self) -> int:
        return 0 if self.is_amd or self.capability < (8, 0) else KB

    def occupancy(self, registers: int, shared_bytes: int, warps: int) -> Occupancy:
        """The blocks of `warps` warps that one multiprocessor holds, by the rules of CUDA's occupancy calculator.

        >>> TARGETS["h100"].occupancy(registers=64, shared_bytes=0, warps=4)
        Occupancy(blocks=8, fraction=0.5, limited_by='registers')
        """
        most_warps = self.threads_per_sm // self.warp_size
        # A thread gets registers in eights, and a warp takes all of its own from one of four register files.
        warps_a_file = self.registers_per_sm // 4 // (_round_up(max(registers, 1), 8) * self.warp_size)
        unit = 512 if self.is_amd else 256 if self.capability < (8, 0) else 128
        shared = _round_up(shared_bytes + self._reserved_shared_bytes, unit)
        limits = {
            "warps": most_warps // warps if warps * self.warp_size <= 1024 else 0,
            "registers": 4 * warps_a_file // warps,
            "shared memory": self.shared_bytes_per_sm // shared if shared else most_warps,
            "blocks": self.blocks_per_sm,
        }
        limit = min(limits, key=limits.__getitem__)
        return Occupancy(limits[limit], limits[limit] * warps / most_warps, limit)

    def __str__(self) -> str:
        return self.name


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


TARGETS = {
    "a100": Target("NVIDIA A100-SXM4-80GB", 80, 108, 40 * MB, 81920 * MB),
    "l4": Target("NVIDIA L4", 89, 58, 48 * MB, 24 << 30),
    "h100": Target("NVIDIA H100 80GB HBM3", 90, 132, 50 * MB, 81559 * MB),
    "h200": Target("NVIDIA H200", 90, 132, 60 * MB, 143771 * MB),
    "b200": Target("NVIDIA B200", 100, 148, 126 * MB, 182631 * MB),
    "mi300x": Target("AMD Instinct MI300X", "gfx942", 304, 4 * MB, 196592 * MB),
}


def lookup(target: "str | Target | Mapping[str, Any]") -> Target:
    """The GPU that `target=` means: a name, a Target, or its fields, where "like" names a GPU to start from.

    With another "arch", the limits of a multiprocessor are that architecture's.

    >>> lookup({"like": "h100", "name": "H100 PCIe", "sms": 114})
    """
    if isinstance(target, Target):
        return target
    if isinstance(target, Mapping):
        given = dict(target)
        base = asdict(lookup(given.pop("like"))) if "like" in given else {"name": "custom GPU"}
        if "arch" in base and given.get("arch", base["arch"]) != base["arch"]:
            base |= dict.fromkeys(_FIXED_BY_ARCH, 0) | {"name": "custom GPU"}
        try:
            return Target(**{**base, **given})
        except (TypeError, ValueError) as error:
            names = ", ".join(field.name for field in fields(Target))
            raise ToolkitError(
                f"This is no description of a GPU: {error}. It needs arch and sms, and takes: {names}."
            ) from None
    known = TARGETS | {gpu.name.lower(): gpu for gpu in TARGETS.values()}
    if isinstance(target, str) and target.strip().lower() in known:
        return known[target.strip().lower()]
    close = difflib.get_close_matches(str(target).lower()[:40], TARGETS, n=1)
    raise ToolkitError(
        f"There is no target {target!r:.40}{f' (did you mean {close[0]!r}?)' if close else ''}. "
        f"Name one of {', '.join(TARGETS)}, or describe your GPU: target={{'arch': 86, 'sms': 82}}."
    )


class DeviceProperties:
    """A target has no clocks, so one that is not built in borrows them, and `on_guess` is told when they are read."""

    def __init__(self, target: Target, on_guess: Callable[[str], None]) -> None:
        self._target, self._on_guess = target, on_guess
        self.name = target.name
        self.major, self.minor = target.capability
        self.gcnArchName = target.arch if target.is_amd else target.name
        self.multi_processor_count = target.sms
        self.warp_size = target.warp_size
        self.regs_per_multiprocessor = target.registers_per_sm
        self.max_threads_per_multi_processor = target.threads_per_sm
        self.max_threads_per_block = 1024
        self.shared_memory_per_block = target.shared_bytes_per_block if target.is_amd else 48 << 10
        self.shared_memory_per_block_optin = target.shared_bytes_per_block
        self.shared_memory_per_multiprocessor = target.shared_bytes_per_sm
        self.total_memory = target.memory_bytes
        self.L2_cache_size = target.l2_bytes
        self.is_integrated = int(target.arch in _INTEGRATED_ARCHITECTURES)
        self.is_multi_gpu_board = 0
        self.uuid = "00000000-0000-0000-0000-000000000000"
        self.pci_bus_id = self.pci_device_id = self.pci_domain_id = 0
        self.xcc_count = None

    clock_rate = property(lambda self: self._clocks()[0])
    memory_clock_rate = property(lambda self: self._clocks()[1])
    memory_bus_width = property(lambda self: self._clocks()[2])

    def _clocks(self) -> tuple[int, int, int]:
        target = self._target

        def distance(key: str) -> tuple[bool, bool, bool, int]:
            known = TARGETS[key]
            differences = known.is_amd != target.is_amd, known.arch != target.arch, known.name != target.name
            return *differences, abs(known.memory_bytes - target.memory_bytes)

        nearest = min(_CLOCKS, key=distance)
        if TARGETS[nearest] != target:
            self._on_guess(f"the clocks and the memory bus of {target} are taken to be those of {TARGETS[nearest]}")
        return _CLOCKS[nearest]

    def __repr__(self) -> str:
        shown = ("name", "major", "minor", "total_memory", "multi_processor_count", "L2_cache_size")
        return f"DeviceProperties({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"
