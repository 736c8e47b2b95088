"""What the JAX and PyTorch drop-ins share: their glue, and being switched on and off."""

import contextlib
import ctypes
import dataclasses
import hashlib
import os
import shlex
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from meshmul import _core

PACKAGE = Path(_core.__file__).parent


@dataclasses.dataclass(frozen=True)
class Stats:
    """The products that ran on our kernels, and by reason those that were left to the host."""

    taken: int
    declined: dict[str, int]


def has_matrix_units() -> bool:
    """Whether the CPU has 16-bit matrix instructions, which the hosts use and we do not."""
    try:
        flags = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False
    return bool(flags & {"amx_bf16", "svebf16", "sme"})


def _cache_folders() -> Iterator[Path]:
    for variable, below in (
        ("MESHMUL_CACHE_DIR", ""),
        ("XDG_CACHE_HOME", "meshmul"),
        ("HOME", ".cache/meshmul"),
    ):
        if os.environ.get(variable):
            yield Path(os.environ[variable], below, "glue").absolute()
            break
    with tempfile.TemporaryDirectory() as folder:  # if that one cannot be written
        yield Path(folder)


def _compile(command: Sequence[str], target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        fresh = Path(folder, target.name)
        try:
            done = subprocess.run([*command, "-o", fresh], capture_output=True, text=True)
        except OSError as error:
            raise RuntimeError(
                f"it needs a C++ compiler; install g++, or set CXX ({error})"
            ) from None
        if done.returncode != 0:
            raise RuntimeError(f"its glue did not compile:\n{done.stderr[-2000:]}")
        # The digest follows the library, which the loader does not mind.
        content = fresh.read_bytes()
        fresh.write_bytes(content + hashlib.sha256(content).digest())
        fresh.replace(target)


def _is_whole(library: Path) -> bool:
    content = library.read_bytes() if library.is_file() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def load_glue(name: str, host_version: str, flags: Sequence[str]) -> ctypes.PyDLL:
    """Compiles glue/NAME.cpp against the installed host, once, since its ABI changes by release."""
    source = PACKAGE / "glue" / f"{name}.cpp"
    arguments = ["-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-w", str(source)]
    arguments += [f"-I{PACKAGE / 'include'}", f"-L{PACKAGE / 'lib'}", "-lmeshmul", *flags]
    texts = [path.read_text() for path in (source, *sorted(PACKAGE.glob("include/meshmul/*")))]
    key = hashlib.sha256(repr((host_version, arguments, texts)).encode()).hexdigest()[:16]
    for folder in _cache_folders():
        library = folder / f"{name}-{key}.so"
        with contextlib.suppress(OSError):
            if not _is_whole(library):
                folder.mkdir(parents=True, exist_ok=True)
                _compile([*shlex.split(os.environ.get("CXX") or "c++"), *arguments], library)
            return ctypes.PyDLL(str(library))
    raise RuntimeError("its glue could not be written or loaded")


class Switch:
    """Turns a drop-in on and off. If it cannot work here, it stays off after one warning."""

    def __init__(
        self,
        host: str,
        turn_on: Callable[[], None],
        turn_off: Callable[[], None],
        self_check: Callable[[], None] | None,
    ) -> None:
        self._host, self._turn_on, self._turn_off = host, turn_on, turn_off
        self._self_check = self_check
        self._lock = threading.RLock()
        self.is_on = False
        self.failure: str | None = None

    def install(self) -> None:
        with self._lock:
            if self.is_on or self.failure:
                return
            self.is_on = True
            try:
                self._turn_on()
                if self._self_check:
                    self._self_check()
                    self._self_check = None
            except Exception as error:  # whatever a new version of the host may raise
                with contextlib.suppress(Exception):
                    self.uninstall()
                self.give_up(error)

    def give_up(self, error: Exception) -> None:
        self.failure = str(error) or type(error).__name__
        message = f"meshmul leaves {self._host} with its own kernels: {self.failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)

    def uninstall(self) -> None:
        with self._lock:
            if self.is_on:
                self.is_on = False
                self._turn_off()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        was_on = self.is_on
        self.install()
        try:
            yield
        finally:
            if not was_on:
                self.uninstall()


def release_of(version: str) -> str:
    return ".".join(version.split(".")[:2])
