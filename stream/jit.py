"""The decorator of every numba kernel."""

import functools
import hashlib
import os
import pickle
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
from numba.core.caching import FunctionCache
from numba.core.types import unliteral

from streamcell.stream.jit_compilers import InnerCompiler, OuterCompiler, QuickCompiler

Function = TypeVar("Function", bound=Callable[..., Any])

_ROOT = Path(__file__).parents[2]
# The modules from which a kernel can take code or constants.
_IMPORT = re.compile(
    r"^from (streamcell\.(?:operators|connectors|stream\.(?:jit|packed|quality))[\w.]*) import (\([^)]*\)|.*)",
    re.MULTILINE,
)
_CONFIG_LOCK = threading.Lock()


class _Cache(FunctionCache):
    """A file that a power cut has left empty or cut short is compiled again."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)  # type: ignore[no-untyped-call]
        except (EOFError, pickle.UnpicklingError):
            self.flush()  # type: ignore[no-untyped-call]
            return None


def kernel(**options: Any) -> Callable[[Function], Function]:
    """Compile on first call, without the GIL, and cache on disk. `options` go to `numba.njit`."""

    def decorate(function: Function) -> Function:
        settings: Any = {"nogil": True, "error_model": "numpy", "pipeline_class": OuterCompiler} | options
        compiled: Any = numba.njit(**settings)(function)
        if settings["pipeline_class"] is InnerCompiler:
            _ignore_constants(compiled)
        elif folder := _cache_folder(function.__module__):
            compiled._cache = _cache_in(folder, function)
        return cast(Function, compiled)

    return decorate


def _cache_in(folder: str, function: Callable[..., Any]) -> _Cache:
    """numba takes the folder from a global, and kernels may be imported by two threads at once."""
    config: Any = numba.config
    with _CONFIG_LOCK:
        usual, config.CACHE_DIR = config.CACHE_DIR, folder
        try:
            return _Cache(function)  # type: ignore[no-untyped-call]
        finally:
            config.CACHE_DIR = usual


def _ignore_constants(dispatcher: Any) -> None:
    """numba would compile a kernel anew for each constant that it is called with."""
    usual = dispatcher.get_call_template
    dispatcher.get_call_template = lambda kinds, named: usual(tuple(map(unliteral, kinds)), named)


# Kernels that allocate nothing count no references, so passing an array costs nothing and they compile faster.
_LEAN: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True}
lean = kernel(**_LEAN)
# The same, for logic that has no loop worth unrolling or vectorising. LLVM takes a quarter of the time.
quick = kernel(**_LEAN, pipeline_class=QuickCompiler)
# For calls from other kernels only. Their code is optimised and cached within their callers'.
inner = kernel(**_LEAN, no_cpython_wrapper=True, pipeline_class=InnerCompiler)
inlined = kernel(**_LEAN, no_cpython_wrapper=True, pipeline_class=InnerCompiler, forceinline=True)


@functools.cache
def _cache_folder(module: str) -> str | None:
    """A folder named after all the source that `module` can inline; None on a read-only system.

    numba itself notices changes only to a kernel's own file, and would run stale helpers.
    """
    digest = hashlib.sha256()
    for path in sorted(_sources(module, set())):
        digest.update(path.read_bytes())
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("streamcell")
    folder = Path(root, "kernels", digest.hexdigest()[:16])
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return str(folder) if os.access(folder, os.W_OK) else None


def _sources(module: str, found: set[Path]) -> set[Path]:
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
    if path not in found and path.is_file():
        found.add(path)
        for parent, names in _IMPORT.findall(path.read_text(encoding="utf-8")):
            for imported in (parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names))):
                _sources(imported, found)
    return found
