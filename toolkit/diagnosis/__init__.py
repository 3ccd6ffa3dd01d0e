"""`tk.accuracy`: which kernel or pass makes a compiled model wrong."""

from toolkit.diagnosis.running import accuracy

__all__ = ["accuracy"]
