"""Calls in a child process, so that a kernel that faults or hangs costs only its own call.

A fault on a GPU ends the CUDA context, and only a new process gets another.
"""

import signal
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, Self


class WorkerError(RuntimeError):
    """The call raised, ended its process or ran out of time. The message says which."""


class Worker:
    """Runs functions that can be pickled, one at a time. After a failure it starts a new process.

    seconds: the longest wait for one result.
    set_up: runs first in each process.
    """

    def __init__(self, seconds: float | None, set_up: Callable[[], None] | None = None) -> None:
        self.seconds, self.set_up = seconds, set_up
        self._child: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        (result,) = self.stream(_once, function, args)
        return result

    def stream[T](self, function: Callable[..., Iterable[T]], *args: Any) -> Iterator[T]:
        """The items of `function(*args)` as they come. Those before a failure are delivered."""
        try:
            if self._child is None:
                self._start()
            self._pipe.send((function, args))
            while items := self._receive(self.seconds):
                yield items[0]
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if self._child is not None:
            self._pipe.close()
            try:
                self._child.join(1)  # An idle child leaves by itself.
            finally:
                self._child.kill()
            self._child.join()
            self._child = None

    def _start(self) -> None:
        context = get_context("spawn")
        self._pipe, theirs = context.Pipe()
        child = context.Process(target=_serve, args=(theirs, self.set_up))
        child.start()
        self._child = child
        theirs.close()
        self._receive(None)  # Importing torch is not part of a call's time.

    def _receive(self, seconds: float | None) -> tuple[Any, ...]:
        if not self._pipe.poll(seconds):
            raise WorkerError(f"it hung: no result in {seconds:g} s")
        try:
            message = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._child.join()
            status = self._child.exitcode
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise WorkerError(f"its process ended: {cause}") from None
        if isinstance(message, str):
            raise WorkerError(message)
        return message


def _once[T](function: Callable[..., T], args: tuple[Any, ...]) -> list[T]:
    return [function(*args)]


def _serve(pipe: Connection, set_up: Callable[[], None] | None) -> None:
    """Sends `(item,)` for a result, `()` when it is ready for a call, and a string for an error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and stops this.
    if set_up:
        set_up()
    while True:
        pipe.send(())
        try:
            function, args = pipe.recv()
        except (EOFError, ConnectionError):
            return
        try:
            for item in function(*args):
                pipe.send((item,))
        except Exception as error:  # A driver or Triton can fail in any way; say how.
            pipe.send(f"{type(error).__name__}: {error}")
            return
