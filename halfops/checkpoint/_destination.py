"""Where output goes. It is made beside that place, and renamed once it is whole and on the disk."""

import contextlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from halfops.checkpoint._errors import CheckpointError, reason
from halfops.checkpoint._files import CONFIG, MODULES, Files

# Windows renames nothing that is open or mapped, and a virus scanner opens each new file for a
# moment. A rename is tried for this many seconds.
_PATIENCE = 5.0


def _sync(path: Path) -> None:
    if path.is_file():
        with open(path, "r+b") as file:
            os.fsync(file.fileno())
    else:
        # Windows, and some network file systems, cannot sync a folder.
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _rename(source: Path, target: Path) -> None:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return os.replace(source, target)
        except PermissionError as error:
            if os.name != "nt":
                raise
            if time.monotonic() >= deadline:
                cause = reason(error).rstrip(".")
                raise OSError(f"{cause}; another program may have it open") from None
        time.sleep(0.05)


@contextlib.contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    """tempfile's folders are private, and on Windows what is made in one stays so when it moves."""
    scratch = path.parent / f".{path.name[:40]}.{secrets.token_hex(4)}.unfinished"
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch)


def _holds(outer: Path, inner: Path) -> bool:
    """Whether `outer` is `inner` or a folder above it, by any link or spelling."""
    ways = inner.resolve(), inner.parent.resolve()
    return any(outer.samefile(each) for way in ways for each in (way, *way.parents))


class Destination:
    """A file or a folder that may be written, checked before any work is done."""

    def __init__(
        self, path: Path, inputs: Sequence[Files], *, is_folder: bool = False, force: bool = False
    ) -> None:
        self.path, self.is_folder, self._force = path, is_folder, force
        self._target = Path(os.path.realpath(path)) if is_folder else path
        if not self._target.parent.is_dir():
            raise self._refusal(f"there is no folder {path.parent}")
        if is_folder and self._target.is_symlink():
            raise self._refusal("it is a link that leads to itself")
        if not path.exists():
            return
        if path.is_dir() != is_folder or not (is_folder or path.is_file()):
            kind = "a folder" if path.is_dir() else "a file" if path.is_file() else "a device"
            raise self._refusal(f"it is {kind}")
        for files in inputs:
            read = [*files.shards, *([files.index] if files.index else [])]
            read += [files.folder / CONFIG] if files.folder else []
            read += files.folder.glob(f"{MODULES}/*.safetensors") if files.folder else []
            if any(each.exists() and _holds(path, each) for each in read):
                raise self._refusal(f"that would overwrite the input {files.source}")
        if is_folder:
            self._check_folder()

    def _refusal(self, cause: str) -> CheckpointError:
        return CheckpointError(f"cannot write {self.path}: {cause}")

    def _check_folder(self) -> None:
        if _holds(self._target, Path.cwd()) or os.path.ismount(self._target):
            raise self._refusal("it is a folder that cannot be replaced; name a new one inside it")
        if any(self._target.iterdir()):
            if not any(self._target.glob("*.safetensors")):
                raise self._refusal("it holds other things than a model, so it is never replaced")
            if not self._force:
                raise self._refusal("it exists; --force replaces it")

    @contextlib.contextmanager
    def draft(self, size: int = 0) -> Iterator[Path]:
        """Yields the path at which to make about `size` bytes of output."""
        parent = self._target.parent
        try:
            # Some network file systems report no size at all.
            if (disk := shutil.disk_usage(parent)).total and disk.free < size:
                raise self._refusal(f"it needs {size:,} bytes, and the disk has {disk.free:,} free")
            with _scratch_beside(self._target) as scratch:
                new = scratch / "new"
                if self.is_folder:
                    new.mkdir()
                yield new
                for path in [*(new.rglob("*") if self.is_folder else []), new]:
                    _sync(path)
                self._publish(new)
            _sync(parent)
        except OSError as error:
            raise self._refusal(reason(error)) from None

    def _publish(self, new: Path) -> None:
        if not (self.is_folder and self._target.exists()):
            _rename(new, self._target)
            return
        self._check_folder()  # It may have appeared meanwhile.
        # This removes read-only files too.
        with tempfile.TemporaryDirectory(dir=new.parent) as discarded:
            old = Path(discarded, "old")
            try:
                _rename(self._target, old)
                _rename(new, self._target)
            finally:
                if old.exists() and new.exists():
                    _rename(old, self._target)
