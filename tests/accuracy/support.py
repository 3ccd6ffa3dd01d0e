"""Small steps with real faults of torch in the middle, and running a reproducer as its reader would."""

import subprocess
import sys

import torch
from torch import nn


class Peak(nn.Module):
    """Inductor takes this argmax in the order of memory, where eager takes it in the order of the shape."""

    def __init__(self):
        super().__init__()
        self.conv, self.table = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), nn.Embedding(144, 8)

    def forward(self, x):
        scores = self.conv(x).relu()
        scores = scores * 2
        where = scores.argmax()
        return self.table(where % 144).tanh()


def peak(device="cpu"):
    torch.manual_seed(0)
    return Peak().to(device), torch.randn(1, 3, 8, 8).to(device, memory_format=torch.channels_last)


class Ties(nn.Module):
    """The maximum is stored in bf16, and the quotient is computed again in float32, so nothing equals it."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 100_000)

    def forward(self, x):
        scores = self.head(x) / 3
        top = scores.amax(-1, keepdim=True)
        ties = (scores == top).sum(-1)
        return (x * ties[:, None]).tanh()


def ties(device="cpu"):
    torch.manual_seed(0)
    return Ties().to(device, torch.bfloat16), torch.randn(4, 8).to(device, torch.bfloat16)


_IN_TURN = """
import runpy, sys
sys.modules["toolkit"] = None
for script in sys.argv[1:]:
    runpy.run_path(script, run_name="__main__")
    print("passed:", script)
"""


def run_alone(*scripts):
    """In one process that cannot import the toolkit, up to the first that fails."""
    command = [sys.executable, "-c", _IN_TURN, *scripts]
    return subprocess.run(command, capture_output=True, text=True, cwd=scripts[0].parent)


def assert_clean(report):
    assert report.ok and not report.gaps, report
    assert set(report.table().status) - {""} == {"ok"}
