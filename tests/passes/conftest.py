import logging

import pytest
import torch

from toolkit._seam.inductor.kernel_calls import with_flags
from toolkit.emulator.launching import run_jit
from toolkit.passes.builtin import attention_launches, depthwise_launches


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


@pytest.fixture(autouse=True)
def kernels_are_understood():
    """If torch cannot tell which arguments a kernel writes, it only logs that, and takes all for written."""

    def fail(record):
        assert record.levelno < logging.WARNING, str(record.exc_info and record.exc_info[1])[-250:]

    log = logging.getLogger("torch._dynamo")
    log.addFilter(fail)
    yield
    log.removeFilter(fail)


@pytest.fixture
def emulated_launches(monkeypatch):
    """The built-in passes' kernels run straight in the emulator, with no graph to compile. Outputs start as NaN."""

    def launched(kernel, grid, outputs, **arguments):
        outputs = {name: each.fill_(torch.nan) for name, each in outputs.items()}
        given = with_flags(kernel, arguments | outputs)
        run_jit(
            kernel,
            tuple(grid),
            **{name: each.detach() if torch.is_tensor(each) else each for name, each in given.items()},
        )
        return [*outputs.values()]

    for module in (attention_launches, depthwise_launches):
        monkeypatch.setattr(module, "launched", launched)
