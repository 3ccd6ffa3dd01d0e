"""What `torch.cuda.get_device_properties` would say of a target."""

from collections.abc import Callable

from toolkit.records.target import TARGETS, Target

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
