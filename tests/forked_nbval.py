"""nbval and its kernel as forks of one clean process, which has imported them, pandas and Inductor, and run nothing.

Those imports take longer than most notebooks take after them.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys

import nbval.plugin
import pandas  # noqa: F401
import pytest
from ipykernel.kernelapp import IPKernelApp

from tests.stack import with_a_large_stack
from toolkit._seam.inductor import setup


def _kernel(pipe, folder):
    gc.freeze()
    os.setsid()  # so that its workers can be ended with it
    os.chdir(folder)
    with_a_large_stack(IPKernelApp.launch_instance, ["-f", pipe.read_text().strip(), "--log-level=ERROR"])


def _nbval(arguments, scratch):
    gc.freeze()  # a collection would walk, and so copy, all that was imported, and pytest ends with several
    os.environ.update(JUPYTER_PATH=str(scratch), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.dup2(os.open(scratch / "stdout", os.O_WRONLY | os.O_CREAT), 1)
    sys.exit(pytest.main([*arguments, "--nbval-kernel-name", "forked"], plugins=[nbval.plugin]))


def run(arguments, folder, scratch):
    """Run pytest with nbval and these arguments, on one notebook in `folder`.

    Jupyter starts a kernel as a command. This one's command only passes the connection file on to the fork, and waits.
    """
    spec = scratch / "kernels" / "forked"
    spec.mkdir(parents=True)
    os.mkfifo(pipe := spec / "connection")
    command = ["sh", "-c", 'echo "$0" > "$1"; exec sleep 600', "{connection_file}", str(pipe)]
    (spec / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "forked", "language": "python"}))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    kernel = context.Process(target=_kernel, args=(pipe, folder))
    client = context.Process(target=_nbval, args=(arguments, scratch), daemon=True)
    kernel.start()
    try:
        client.start()
        client.join()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(kernel.pid, signal.SIGKILL)
        kernel.kill()
        kernel.join()
    return subprocess.CompletedProcess(arguments, client.exitcode, (scratch / "stdout").read_text())


setup.warm_up()
