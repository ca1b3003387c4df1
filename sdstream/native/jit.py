"""Compile kernels once per installation, and keep them in the user's cache."""

import atexit
import contextlib
import functools
import hashlib
import os
import pickle
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.extending
from numba.core import caching, registry, types

F = TypeVar("F", bound=Callable[..., Any])

# The target, its type and its features, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can choose.
PROCESSOR = registry.cpu_target.target_context.codegen().magic_tuple()

_PACKAGE = Path(__file__).parent.parent
_IMPORT = re.compile(r"^from sdstream\.([\w.]+) import", re.MULTILINE)
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """Compile a function that Python calls. It is cached, and releases the GIL."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    dispatcher._cache = _Cache(function)
    return cast(F, dispatcher)


def tight(function: F) -> F:
    """Compile a function that only kernels call. It makes no arrays, and counts no references."""
    return cast(F, _step(function, is_inlined=False))


def inline(function: F) -> F:
    """A small `tight` function that always becomes part of its caller."""
    return cast(F, _step(function, is_inlined=True))


def _step(function: Any, is_inlined: bool) -> Any:
    options = {"_nrt": False, "forceinline": is_inlined}
    dispatcher = numba.njit(**_OPTIONS, **options, no_cpython_wrapper=True)(function)
    resolve = dispatcher.get_call_template
    # numba would compile the step again for each constant and integer width that it is given.
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(_general, args)), kws)
    return dispatcher


def _general(kind: Any) -> Any:
    kind = types.unliteral(kind)
    return types.int64 if isinstance(kind, types.Integer) and kind.bitwidth < 64 else kind


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """numba's `intrinsic`: a function that writes LLVM code."""
    return cast(Callable[..., Any], numba.extending.intrinsic(prefer_literal=True)(function))


@functools.cache
def _cache_root() -> Path:
    """The cache holds machine code, so it is never put where another user could write."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    root = Path(numba.config.CACHE_DIR or Path(home, "sdstream"))
    with contextlib.suppress(OSError):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(root.iterdir()):  # a filled cache may be read-only, as in a container
            tempfile.TemporaryFile(dir=root).close()
        return root
    print(f"sdstream: cannot keep kernels in {root}; set NUMBA_CACHE_DIR", file=sys.stderr)
    root = Path(tempfile.mkdtemp(prefix="sdstream-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


@functools.cache
def _cache_folder(source_file: Path) -> str:
    """numba notices a change only in a kernel's own file, so the name covers all it may call.

    Kernel files must therefore import each other as `from sdstream.package.module import name`.
    """
    digest = hashlib.sha256(f"{numba.__version__} {numba.config.BOUNDSCHECK} {PROCESSOR}".encode())
    for path in sorted(_imported(source_file, set())):
        digest.update(path.read_bytes())
    return str(_cache_root() / f"{source_file.stem}-{digest.hexdigest()[:16]}")


def _imported(path: Path, found: set[Path]) -> set[Path]:
    """This file and, through its imports, every compiled module of ours that it can reach.

    All that `native` imports counts too, since its constants become part of the machine code.
    """
    found.add(path)
    for module in _IMPORT.findall(path.read_text("utf-8")):
        source = _PACKAGE / f"{module.replace('.', '/')}.py"
        if source not in found and source.exists():
            if _is_compiled(source):
                _imported(source, found)
            elif path.parent.name == "native":
                found.add(source)
    return found


@functools.cache
def _is_compiled(path: Path) -> bool:
    return path.parent.name == "native" or b"sdstream.native" in path.read_bytes()


class _Locator(caching.InTreeCacheLocator):  # type: ignore[misc]
    def get_cache_path(self) -> str:
        return _cache_folder(Path(self._py_file))

    def ensure_cache_path(self) -> None:
        with contextlib.suppress(OSError):  # a read-only cache is still read
            super().ensure_cache_path()


class _Store(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)


class _Files(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Damaged machine code would crash the process, so each file ends in a checksum."""

    def _dump(self, content: Any) -> bytes:
        data: bytes = super()._dump(content)
        return data + hashlib.sha256(data).digest()

    def _load_data(self, name: str) -> Any:
        data = Path(self._data_path(name)).read_bytes()
        if hashlib.sha256(data[:-32]).digest() != data[-32:]:
            raise pickle.UnpicklingError("the checksum does not match")
        return pickle.loads(data)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Store

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            compiled = super().load_overload(sig, target_context)
        except Exception:  # a damaged index can make pickle raise anything
            with contextlib.suppress(OSError):
                self.flush()
            compiled = None
        if compiled is None:
            _announce()
        return compiled

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs the next start time, no more
            super().save_overload(sig, data)


@functools.cache
def _announce() -> None:
    print("sdstream: compiling kernels for this machine; this happens once", file=sys.stderr)
