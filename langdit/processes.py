"""Runs a function in a new Python, which has none of the plugins that this one has loaded.

`multiprocessing` would import the caller's script again, and leaves its children running when their parent is killed.
"""

import atexit
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, Generic, NamedTuple, Self, TypeVar

from langdit.credentials import StreamWithoutCredentials
from langdit.files import PACKAGE, cache_compiled_code

T = TypeVar("T")
_START = f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!r}); from {__name__} import main; main()"
_STDERR = 2
_EXIT_SECONDS = 10


class SubprocessDiedError(Exception):
    """The child process ended before its function had returned or raised."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code


class _Returned(NamedTuple):
    value: Any


class _Raised(NamedTuple):
    error: BaseException


def _send(connection: Connection, message: object) -> None:
    with suppress(BrokenPipeError):  # The other side has gone, which shows when this one next reads.
        connection.send_bytes(pickle.dumps(message))


def _kill(pid: int) -> None:
    """Kills a process, with its children if it leads a process group."""
    with suppress(ProcessLookupError):
        if os.getpgid(pid) == pid:
            os.killpg(pid, signal.SIGKILL)
        else:
            os.kill(pid, signal.SIGKILL)


class Parent:
    """The parent process, as the function in a `Subprocess` sees it."""

    def __init__(self, incoming: Connection, outgoing: Connection, stops_itself: bool) -> None:
        self.pid = os.getppid()
        self.wants_stop = threading.Event()
        """Set once the parent has called `ask_to_stop`, or has died."""
        self._temporary_folder = os.environ["TMPDIR"]
        self._outgoing = outgoing
        self._sending = threading.Lock()
        self._messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(incoming, stops_itself), daemon=True).start()

    def _listen(self, incoming: Connection, stops_itself: bool) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._messages.put(incoming.recv_bytes())
        self.wants_stop.set()
        if not stops_itself:
            self.delete_temporary_folder()
            _kill(os.getpid())

    def delete_temporary_folder(self) -> None:
        """Deletes this process's temporary folder, which the parent cannot do if it has died."""
        shutil.rmtree(self._temporary_folder, ignore_errors=True)

    def send(self, message: object) -> None:
        """Sends a message to the parent. Any thread may call it."""
        with self._sending:
            _send(self._outgoing, message)

    def receive(self) -> Any:
        """Waits for the parent's next message."""
        return pickle.loads(self._messages.get())


class Subprocess(Generic[T]):
    """Calls `function(parent, *arguments)` in a new Python, from this very copy of the package.

    The function must be importable, and its arguments, messages and result picklable. Leaving the `with` block kills
    the child. It has a session of its own, so Ctrl-C reaches the parent alone, and it prints to standard error.
    It has a temporary folder of its own too, so nothing stays behind when it or one of its children is killed.

    Args:
        on_terminal: Share the parent's terminal instead, with its input, output and Ctrl-C.
        stops_itself: The function watches `Parent.wants_stop`. Otherwise the child is killed when the parent dies.
        log: A file for all that the child prints.
        environment: The child's environment, if not the parent's.
    """

    def __init__(
        self,
        function: Callable[..., T],
        *arguments: object,
        on_terminal: bool = False,
        stops_itself: bool = False,
        log: IO[bytes] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        call = pickle.dumps((function, arguments))
        child_incoming, self._outgoing = Pipe(duplex=False)
        self._incoming, child_outgoing = Pipe(duplex=False)
        descriptors = [child_incoming.fileno(), child_outgoing.fileno()]
        name = f"{function.__module__}.{function.__name__}"  # Only for `ps` to show.
        cache_compiled_code()  # Or it would go with the temporary folder.
        self._temporary_folder = tempfile.mkdtemp(prefix="langdit-")
        with child_incoming, child_outgoing:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *map(str, descriptors), str(int(stops_itself)), name],
                stdin=None if on_terminal else subprocess.DEVNULL,
                stdout=None if on_terminal else log or _STDERR,
                stderr=log,
                env={**(environment or os.environ), "TMPDIR": self._temporary_folder},
                pass_fds=descriptors,
                start_new_session=not on_terminal,
            )
        self.pid = self._process.pid
        with suppress(BrokenPipeError):
            self._outgoing.send_bytes(call)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def exit_code(self) -> int | None:
        """The child's exit code, or None while it runs."""
        return self._process.poll()

    def send(self, message: object) -> None:
        """Sends a message, which the function gets from `Parent.receive`."""
        _send(self._outgoing, message)

    def ask_to_stop(self) -> None:
        """Sets `Parent.wants_stop` in the child. Nothing can be sent afterwards."""
        self._outgoing.close()

    def has_answered(self, timeout: float) -> bool:
        """Waits up to `timeout` seconds for a message, the function's end or the child's death."""
        return self._incoming.poll(timeout)

    def receive(self) -> Any:
        """Waits for the function's next message. Raises what the function raised, or `SubprocessDiedError`."""
        try:
            content = self._incoming.recv_bytes()
        except (EOFError, OSError):
            raise SubprocessDiedError(self._process.wait()) from None
        message = pickle.loads(content)
        if isinstance(message, _Returned | _Raised):
            with suppress(subprocess.TimeoutExpired):  # So that its exit handlers can run.
                self._process.wait(_EXIT_SECONDS)
        if isinstance(message, _Raised):
            raise message.error
        return message

    def result(self, on_message: Callable[[Any], None] = lambda message: None) -> T:
        """Waits for what the function returns, and passes its messages on meanwhile. Raises as `receive` does."""
        message = self.receive()
        while not isinstance(message, _Returned):
            on_message(message)
            message = self.receive()
        value: T = message.value
        return value

    def close(self) -> None:
        """Kills the child, if it still runs, and deletes its temporary folder."""
        if self.exit_code is None:
            _kill(self.pid)
        self._process.wait()
        self._outgoing.close()
        self._incoming.close()
        shutil.rmtree(self._temporary_folder, ignore_errors=True)


def _sendable(error: BaseException) -> BaseException:
    """The error, or a stand-in if pickling loses it, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the child process:\n{trace}")
    return error


def main() -> None:
    """The entry point of the child process."""
    reading, writing, stops_itself = map(int, sys.argv[1:4])
    # A program that the function starts must not hold the pipes open, or this process's death would not show.
    os.set_inheritable(reading, False)
    os.set_inheritable(writing, False)
    sys.stderr = StreamWithoutCredentials(
        sys.stderr.buffer, sys.stderr.encoding, sys.stderr.errors, line_buffering=True
    )
    atexit.register(shutil.rmtree, os.environ["TMPDIR"], ignore_errors=True)
    incoming = Connection(reading, writable=False)
    try:
        call = incoming.recv_bytes()
    except (EOFError, OSError):
        return
    parent = Parent(incoming, Connection(writing, readable=False), bool(stops_itself))
    try:
        function, arguments = pickle.loads(call)
        parent.send(_Returned(function(parent, *arguments)))
    except (Exception, KeyboardInterrupt) as error:
        parent.send(_Raised(_sendable(error)))
