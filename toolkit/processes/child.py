"""A child process that answers requests. It may crash or hang without taking the notebook along."""

import contextlib
import ctypes
import faulthandler
import gc
import logging
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
import torch

from toolkit._seam import forking
from toolkit.errors import MissingPrerequisite, ToolkitError, ToolkitWarning
from toolkit.processes.channel import Channel
from toolkit.processes.failures import ChildCrashed, shorten

Handler = Callable[[Any], Any]

_START_TIMEOUT_S = 600
_PR_SET_PDEATHSIG = 1

# A fork that inherited another child's end of its socket would hide that child's death.
_starting = threading.RLock()
_to_parent: Channel | None = None


class Child:
    """Calls `start()` in a new process, and answers each request with the function that it returns.

    A forked child sees the notebook's ops and tensors as they are, but cannot use CUDA. A spawned one can, takes
    seconds to start, and gets `start` pickled. `serve` answers the child's calls to `ask_parent`. What the child
    prints is passed on when it is closed, unless it is `quiet`.

    >>> with Child(lambda: abs) as child:
    ...     child.ask(-1)
    """

    def __init__(
        self, start: Callable[[], Handler], *, spawn: bool = False, quiet: bool = False, serve: Handler | None = None
    ) -> None:
        if not hasattr(os, "fork"):
            raise MissingPrerequisite("This runs in a child process, which needs Linux (on Windows, use WSL).")
        self._quiet, self._serve, self._has_started = quiet, serve, False
        self._folder = Path(tempfile.mkdtemp(prefix="toolkit-"))
        self._killing = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        with contextlib.nullcontext() if spawn else forking.no_compilation_under_way(), _starting:
            ours, theirs = socket.socketpair()
            self._channel = Channel(ours)
            self._pid = self._spawn(theirs) if spawn else _fork()
            if self._pid:
                theirs.close()
        if not self._pid:
            self._run_forked(Channel(theirs), start)
        if spawn:
            self._channel.send(cloudpickle.dumps(start))

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_alive(self) -> bool:
        return bool(self._pid) and (self._process is None or self._process.poll() is None)

    def ask(self, request: Any, timeout_s: float | None = None) -> Any:
        """The child's answer. Its error comes back as a short ToolkitError, and its ToolkitWarnings as they are.

        If it dies, or is silent for `timeout_s` once it has started, it is ended and ChildCrashed is raised.
        """
        if not self._has_started:
            try:
                self._exchange(None, _START_TIMEOUT_S)
            except ToolkitError:
                self.kill()
                raise
            self._has_started = True
        return self._exchange(cloudpickle.dumps(request), timeout_s)

    def kill(self) -> int:
        """End the child and whatever it started, and return its exit code. Any thread may call this, twice too."""
        with self._killing:
            pid, self._pid = self._pid, 0
            if not pid:
                return 0
            for kill in (os.killpg, os.kill):
                with contextlib.suppress(OSError):
                    kill(pid, signal.SIGKILL)
            if self._process is not None:
                return self._process.wait()
            with contextlib.suppress(ChildProcessError):
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            return 0

    def close(self) -> None:
        self.kill()
        self._channel.socket.close()
        if not self._quiet:
            sys.stdout.write(self._written("out"))
            sys.stderr.write(self._written("err") if os.environ.get("TORCH_LOGS") else "")
        shutil.rmtree(self._folder, ignore_errors=True)

    def _exchange(self, message: bytes | None, timeout_s: float | None) -> Any:
        while True:
            try:
                if message is not None:
                    self._channel.send(message)
                kind, value, notes = pickle.loads(self._channel.receive(timeout_s))
            except TimeoutError:
                self.kill()
                raise ChildCrashed(f"The child process was stopped after {timeout_s:g} s.", timed_out=True) from None
            except EOFError:
                raise self._describe_death() from None
            for note in notes:
                warnings.warn(note, ToolkitWarning, stacklevel=5)
            if kind == "error":
                raise value
            if kind == "answer":
                return value
            message = pickle.dumps(self._serve(value) if self._serve else None, protocol=5)

    def _describe_death(self) -> ChildCrashed:
        code, log = self.kill(), self._written("err").strip()
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        hint = " It may have run out of memory." if code == -signal.SIGKILL else ""
        last = "\n".join(line[:200] for line in log.splitlines()[-4:])
        error = ChildCrashed(f"The child process {how}; this one is unharmed.{hint}\n{last}".strip())
        error.details = log[-20_000:]
        return error

    def _written(self, stream: str) -> str:
        path = self._folder / stream
        return path.read_text(errors="replace") if path.exists() else ""

    def _spawn(self, theirs: socket.socket) -> int:
        """A new interpreter, which does not run the user's script again. In its own session, it gets no Ctrl-C."""
        code = f"import {__name__} as child; child._run_spawned({theirs.fileno()}, {os.getpid()})"
        path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path), os.getcwd()])
        with open(self._folder / "out", "ab") as out, open(self._folder / "err", "ab") as err:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        return self._process.pid

    def _run_forked(self, channel: Channel, start: Callable[[], Handler]) -> NoReturn:
        try:
            if _to_parent is None:  # a group of its own lets the parent end the compilers that it starts, too
                os.setpgid(0, 0)
            else:
                _to_parent.socket.close()
            self._channel.socket.close()
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            self._notebooks_streams = sys.stdout, sys.stderr  # closing them from here would reach into the parent
            _detach_from_notebook(self._folder)
            _answer_requests(channel, start)
        finally:
            os._exit(0)


def ask_parent(question: Any) -> Any:
    """In a child: the answer of the `serve` function that it was started with."""
    assert _to_parent is not None, "only a child has a parent to ask"
    _to_parent.send(pickle.dumps(("question", question, [])))
    return pickle.loads(_to_parent.receive())


def _fork() -> int:
    with warnings.catch_warnings(action="ignore"):  # Python warns of any fork in a process that has threads
        return os.fork()


def _detach_from_notebook(folder: Path) -> None:
    """Let go of the parent's streams, signals and threads."""
    gc.freeze()  # a collection would walk, and so copy, every page of the parent's objects
    signal.set_wakeup_fd(-1)
    faulthandler.disable()
    old = sys.stdout, sys.stderr
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if vars(handler).get("stream") in old:
                handler.stream = sys.stderr
    tempfile.tempdir = str(folder)
    torch.set_num_threads(1)  # OpenMP's threads did not come along
    forking.allow_autograd()


def _run_spawned(descriptor: int, parent: int) -> None:
    def end_with_parent() -> None:
        """The kernel's own signal would come when the thread that spawned this process ends, which is too soon."""
        while os.getppid() == parent:
            time.sleep(0.25)
        os.killpg(os.getpgrp(), signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    channel = Channel(socket.socket(fileno=descriptor))
    _answer_requests(channel, lambda: pickle.loads(channel.receive())())


def _answer_requests(channel: Channel, start: Callable[[], Handler]) -> None:
    global _to_parent
    _to_parent, handlers, notes = channel, [], []

    def note(text: Warning | str, category: type[Warning], *where: Any) -> None:
        if issubclass(category, ToolkitWarning):
            notes.append(str(text))

    def answer(work: Callable[[], Any]) -> None:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("always", ToolkitWarning)
            warnings.showwarning = note  # type: ignore[assignment]
            try:
                message = cloudpickle.dumps(("answer", work(), notes))
            except BaseException as error:
                message = pickle.dumps(("error", shorten(error), notes))
        notes.clear()
        sys.stdout.flush()
        channel.send(message)

    answer(lambda: handlers.append(start()))
    while True:  # until the parent kills this process, or its socket closes and an answer cannot be sent
        answer(lambda: handlers[0](pickle.loads(channel.receive())))
