"""The decorator of every numba kernel."""

import functools
import hashlib
import os
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
from numba import _dynfunc  # type: ignore[attr-defined]
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

Function = TypeVar("Function", bound=Callable[..., Any])

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (streamcell\.operators[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class _Cache(FunctionCache):
    """A file that a power cut has left empty or cut short is compiled again."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)  # type: ignore[no-untyped-call]
        except (EOFError, pickle.UnpicklingError):
            self.flush()  # type: ignore[no-untyped-call]
            return None


class _UnfinishedLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _InnerCompiler(Compiler):
    """Leaves optimisation and machine code to the outermost caller.

    numba would do both anew at each level of calls, for a function and all those below it.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)  # type: ignore[no-untyped-call]
        context = self.state.targetctx
        self.state.library = _UnfinishedLibrary(context.codegen(), "inner")  # type: ignore[no-untyped-call]
        self.state.targetctx = context.subtarget(get_executable=_uncallable)


def _uncallable(library: Any, description: Any, environment: Any) -> Any:
    return _dynfunc.make_function(
        description.lookup_module(), description.qualname, "", 0, environment, (library,)
    )


def kernel(**options: Any) -> Callable[[Function], Function]:
    """Compile on first call, without the GIL, and cache on disk. `options` go to `numba.njit`."""

    def decorate(function: Function) -> Function:
        folder = _cache_folder(function.__module__)
        settings: Any = {"nogil": True, "error_model": "numpy"} | options
        wants_cache = settings.pop("cache", True)
        config: Any = numba.config
        usual, config.CACHE_DIR = config.CACHE_DIR, folder or ""
        try:
            compiled: Any = numba.njit(**settings)(function)
            if wants_cache and folder:
                compiled._cache = _Cache(function)  # type: ignore[no-untyped-call]
            return cast(Function, compiled)
        finally:
            config.CACHE_DIR = usual

    return decorate


# Kernels that allocate nothing count no references, so passing an array costs nothing and they compile faster.
lean = kernel(_nrt=False, no_cfunc_wrapper=True)
# The same, for calls from other kernels only. Their code is cached within their callers'.
INNER = {
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
    "pipeline_class": _InnerCompiler,
}
inner = kernel(**INNER, cache=False)
inlined = kernel(**INNER, cache=False, forceinline=True)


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
