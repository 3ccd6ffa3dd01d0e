"""Private caches, seeded property tests, the `gpu` marker, and settings that make every compilation cheaper."""

import gc
import os
import shutil
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests.stack import with_a_large_stack

# Both are read on import, here and in every process that a test starts.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # an idle thread would spin on another worker's core
os.environ.setdefault("SYMPY_CACHE_SIZE", "20000")  # one graph's index expressions overflow the default of 1000
gc.set_threshold(20_000)  # at the default of 700, a graph is walked many times while it is built

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    os.environ["RAY_TQDM_PATCH_PRINT"] = "0"  # Ray would replace `print` for the tests that follow its own
    if hasattr(config, "workerinput"):  # an xdist worker inherits the caches of its parent
        return
    # TOOLKIT_TEST_CACHE names a folder to keep, which makes a second run much quicker.
    root = os.environ.get("TOOLKIT_TEST_CACHE")
    if not root:
        root = tempfile.mkdtemp(prefix="toolkit-tests-")
        config.add_cleanup(lambda: shutil.rmtree(root, ignore_errors=True))
    for name in ("TORCHINDUCTOR", "TRITON", "TOOLKIT"):
        os.environ[f"{name}_CACHE_DIR"] = os.path.join(root, name.lower())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    return with_a_large_stack(item.config.pluginmanager.get_plugin("runner").pytest_runtest_protocol, item, nextitem)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
