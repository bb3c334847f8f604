"""Starts the programs of one run, waits for them to serve, and stops them."""

import contextlib
import ctypes
import http.client
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from errors import HarnessError

# A dozen Python programs start at once, perhaps on two busy cores.
START_SECS = 180
LOG_TAIL_BYTES = 2000
PR_SET_PDEATHSIG = 1

# Our namespace starts empty, and the kernel hands out ports only from 32768, so these are free.
_ports = itertools.count(20000)


def next_port() -> int:
    return next(_ports)


def exit_on_signals() -> None:
    """Turns the signals that ask us to stop into SystemExit, so that `Processes` cleans up."""
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda received, _: sys.exit(128 + received))


@dataclass(frozen=True)
class _Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path


class Processes:
    """A context manager. `folder` is scratch space that lasts as long as the programs do."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="pointsman-mocker-")
        self._children: list[_Child] = []
        self.folder = Path(self._scratch.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            # Once a child is reaped, its id may be another process's.
            if child.process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.process.pid, signal.SIGKILL)
                child.process.wait()
        self._scratch.cleanup()

    def start(self, name: str, command: Sequence[object], variables: Mapping[str, str]) -> None:
        """Call it before any thread starts: Python code runs between the fork and the exec."""
        log = self.folder / f"{len(self._children)}.log"
        inherited = {key: value for key, value in os.environ.items() if not _would_change_a_run(key)}
        try:
            with log.open("wb") as output:
                process = subprocess.Popen(
                    [str(word) for word in command],
                    env={**inherited, **variables},
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                    preexec_fn=_die_with_parent,  # noqa: PLW1509 (there are no threads yet)
                )
        except OSError as error:
            raise HarnessError(f"cannot start {name}: {error}") from error
        self._children.append(_Child(name, process, log))

    def check(self) -> None:
        """Raises if a program has exited, with the end of its log."""
        for child in self._children:
            status = child.process.poll()
            if status is not None:
                tail = child.log.read_bytes()[-LOG_TAIL_BYTES:].decode(errors="replace")
                raise HarnessError(f"{child.name} exited with status {status}\n{tail}".strip())

    def wait_for(self, port: int, path: str, is_ready: Callable[[bytes], bool] = lambda _: True) -> None:
        """Returns once `path` answers 200, with a body that `is_ready` accepts."""
        deadline = time.monotonic() + START_SECS
        while time.monotonic() < deadline:
            self.check()
            body = _get(port, path)
            if body is not None and is_ready(body):
                return
            time.sleep(0.25)
        raise HarnessError(f"{path} on port {port} was not ready after {START_SECS} seconds")


def _would_change_a_run(variable: str) -> bool:
    return variable.startswith(("DYN_", "POINTSMAN_")) or variable.lower().endswith("_proxy")


def _die_with_parent() -> None:
    """Has the kernel stop the child if we are killed before we can."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _get(port: int, path: str) -> bytes | None:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.read() if reply.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None
