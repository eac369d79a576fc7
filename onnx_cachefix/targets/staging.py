"""Build the output out of sight, and put it in place so that no moment pairs an old graph with new weights.

The old graph is withdrawn first and the new one arrives last. In between, the target is absent.
"""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from onnx_cachefix.errors import UsageError

PREFIX = ".onnx-cachefix-"


class Stage:
    """Files written under `files` land at the same relative places under the destination."""

    def __init__(self, root: Path, destination: Path, graph: Path) -> None:
        self.files, self._old = root / "new", root / "old"
        self._destination, self._graph = destination, graph
        (self.files / graph).parent.mkdir(parents=True)
        self._old.mkdir()

    def commit(self, settle: Callable[[Path], list[Path]]) -> None:
        """Put the files in place. `settle` may still change them, and returns the old ones to withdraw, in order."""
        with _uninterrupted(), contextlib.suppress(OSError):  # another run may have made the folder first
            if not self._destination.exists():
                self._destination.parent.mkdir(parents=True, exist_ok=True)
                self.files.rename(self._destination)
                return
        with _locked(self._destination):
            leftovers = settle(self.files)
            others = [name for name in files_in(self.files) if name != self._graph]
            with _uninterrupted():
                if others or leftovers:
                    self._exchange(others, leftovers)
                else:
                    (self._destination / self._graph).parent.mkdir(parents=True, exist_ok=True)
                    (self.files / self._graph).replace(self._destination / self._graph)

    def _exchange(self, others: list[Path], leftovers: list[Path]) -> None:
        # A folder's record sorts first, so it leaves after the files that it lists and arrives before them.
        withdrawn = [self._graph, *leftovers, *reversed(others)]
        moves = [(self._destination / name, self._old / str(n)) for n, name in enumerate(withdrawn)]
        moves = [(old, aside) for old, aside in moves if os.path.lexists(old)]
        moves += [(self.files / name, self._destination / name) for name in (*others, self._graph)]
        done: list[tuple[Path, Path]] = []
        try:
            for start, end in moves:
                end.parent.mkdir(parents=True, exist_ok=True)
                start.rename(end)
                done.append((start, end))
        except OSError:
            for start, end in reversed(done):
                end.rename(start)
            raise
        for folder in {name.parent for name in leftovers}:
            with contextlib.suppress(OSError):  # it is not empty
                (self._destination / folder).rmdir()


@contextlib.contextmanager
def staged(destination: Path, graph: Path, *, beside: bool) -> Iterator[Stage]:
    """`graph` is the model's path under `destination`. A folder that is make's target is staged `beside` itself."""
    home = destination.resolve()
    if beside and home.is_dir() and os.access(home.parent, os.W_OK) and not os.path.ismount(home):
        home = home.parent
    while not home.exists():
        home = home.parent
    with contextlib.ExitStack() as stack:
        for folder in (home, *home.parents):  # a run stages further up while its folder does not exist
            _clear_abandoned(folder)
        with _locked(home), _uninterrupted():
            root = Path(tempfile.mkdtemp(prefix=PREFIX, dir=home))
            stack.callback(_remove, root)
            stack.enter_context(_locked(root))
        yield Stage(root, destination.resolve(), graph)


def files_in(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def at_rest(destination: Path) -> contextlib.AbstractContextManager[None]:
    """Return a block during which no run moves its files into the destination."""
    return _locked(destination) if destination.is_dir() else contextlib.nullcontext()


def refuse_overwriting(targets: Iterable[Path], sources: Iterable[Path]) -> None:
    protected = list(sources)
    for target in targets:
        if target.exists() and not target.is_file():
            raise UsageError(f"'{target}' exists and is not a plain file. Choose another output.")
        for source in protected if target.exists() else ():
            if target.samefile(source):
                raise UsageError(f"Writing '{target}' would overwrite the source's '{source}'. Choose another output.")


def _remove(root: Path) -> None:
    with _uninterrupted():
        shutil.rmtree(root, ignore_errors=True)


def _clear_abandoned(home: Path) -> None:
    """A run holds the lock on its stage for as long as it lives, so a stage that can be locked has no owner."""
    for root in home.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError), _locked(home), _locked(root, wait=False):
            if not root.is_symlink() and {entry.name for entry in root.iterdir()} <= {"new", "old"}:
                shutil.rmtree(root)


@contextlib.contextmanager
def _locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Where folders cannot be locked (Windows, some network disks), no stage is taken for abandoned."""
    if sys.platform == "win32":
        if not wait:
            raise BlockingIOError
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            if not wait:
                raise
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C and SIGTERM wait until the block is over."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    handlers = {n: signal.signal(n, lambda number, _: arrived.append(number)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for waiting in arrived:
            signal.raise_signal(waiting)
