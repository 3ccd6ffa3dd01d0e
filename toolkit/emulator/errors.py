"""The emulator's errors."""

from toolkit.errors import ToolkitError


class EmulationError(ToolkitError):
    """A kernel did something that is wrong on a GPU too, or something that cannot be emulated."""


class OutOfBounds(EmulationError):
    """A kernel loaded or stored outside one of its tensors."""
