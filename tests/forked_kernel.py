"""Jupyter kernels that start as forks of one clean process, which has imported torch and Inductor and run nothing.

Those imports take 10 s, which is more than most notebooks take after them.
"""

import contextlib
import json
import multiprocessing
import os
import signal

from ipykernel.kernelapp import IPKernelApp

from toolkit._seam.inductor import setup

NAME = "forked"


def _serve(pipe, folder):
    os.setsid()  # its workers end with it
    os.chdir(folder)
    IPKernelApp.launch_instance(["-f", pipe.read_text().strip(), "--log-level=ERROR"])


@contextlib.contextmanager
def forked_kernel(folder, jupyter_path):
    """One kernel in `folder`, which a client with that `JUPYTER_PATH` finds under `NAME`.

    Jupyter starts a kernel as a command. This one's command only passes the connection file on to the fork, and waits.
    """
    spec = jupyter_path / "kernels" / NAME
    spec.mkdir(parents=True)
    os.mkfifo(pipe := spec / "connection")
    command = ["sh", "-c", 'echo "$0" > "$1"; exec sleep infinity', "{connection_file}", str(pipe)]
    (spec / "kernel.json").write_text(json.dumps({"argv": command, "display_name": NAME, "language": "python"}))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    kernel = context.Process(target=_serve, args=(pipe, folder))
    kernel.start()
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(kernel.pid, signal.SIGKILL)
        kernel.kill()
        kernel.join()


setup.warm_up()
