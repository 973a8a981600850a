"""numba's compiler, less the work that it does again at each level of calls."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import binding
from numba import _dynfunc  # type: ignore[attr-defined]
from numba.core import ir, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.untyped_passes import IRProcessing
from numba.cpython.builtins import cast_int, do_minmax
from numba.extending import intrinsic

# mypy: allow-untyped-calls, allow-untyped-decorators


def _choice(comparison: Callable[[Any, Any], Any]) -> Any:
    def choose(context: Any, a: Any, b: Any) -> Any:
        def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
            return do_minmax(target, builder, signature.args, values, comparison)

        are_numbers = all(isinstance(each, types.Number | types.Boolean) for each in (a, b))
        return (context.unify_types(a, b)(a, b), generate) if are_numbers else None

    return intrinsic(choose)


_INSTRUCTIONS = {("min", 2): _choice(operator.lt), ("max", 2): _choice(operator.gt), ("int", 1): cast_int}


@register_pass(mutates_CFG=False, analysis_only=False)
class _BuiltinsInPlace(FunctionPass):
    """numba would compile `min`, `max` and `int` as functions of their own, for each pair of types."""

    _name = "builtins_in_place"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for call in block.find_exprs("call"):
                (callee, *others) = state.func_ir._definitions[call.func.name]
                is_builtin = isinstance(callee, ir.Global) and callee.value in (min, max, int)
                if is_builtin and not (others or call.kws) and call.func.is_temp:
                    callee.value = _INSTRUCTIONS.get((callee.name, len(call.args)), callee.value)
        return True


class _Library(JITCodeLibrary):
    """Links each inner kernel below it once, and lets LLVM know that nothing else calls them."""

    def finalize(self) -> None:
        below = list(dict.fromkeys(_below(self, set())))
        inner = [each for each in below if isinstance(each, _InnerLibrary)]
        self._linking_libraries = [each for each in below if each not in inner]
        for library in inner:
            self._final_module.link_in(library._final_module, preserve=True)
        for library in inner:
            for function in library.get_defined_functions():
                if function.linkage == binding.Linkage.external:
                    self._final_module.get_function(function.name).linkage = "internal"
        super().finalize()


class _QuickLibrary(_Library):
    def _optimize_functions(self, module: Any) -> None:
        _tidy(module, self._codegen)

    def _optimize_final_module(self) -> None:
        options = binding.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_interleaving = options.loop_vectorization = False
        builder = binding.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _InnerLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        _tidy(module, self._codegen)

    def finalize(self) -> None:
        self._finalized = True


def _below(library: Any, seen: set[Any]) -> Iterator[Any]:
    for each in library._linking_libraries:
        if each not in seen:
            seen.add(each)
            yield each
            if isinstance(each, _InnerLibrary):
                yield from _below(each, seen)


def _tidy(module: Any, codegen: Any) -> None:
    module.data_layout = codegen._data_layout
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, codegen._pass_builder())


class OuterCompiler(Compiler):
    library: type[JITCodeLibrary] = _Library

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = self.library(self.state.targetctx.codegen(), "kernel")
        self.state.library.enable_object_caching()

    def define_pipelines(self) -> Any:
        (passes,) = super().define_pipelines()
        passes.add_pass_after(_BuiltinsInPlace, IRProcessing)
        passes.finalize()
        return [passes]


class QuickCompiler(OuterCompiler):
    """Neither unrolls nor vectorises. That takes most of LLVM's time, and does nothing for branching logic."""

    library = _QuickLibrary


class InnerCompiler(OuterCompiler):
    """Leaves linking, optimisation and machine code to the outermost caller."""

    library = _InnerLibrary

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.targetctx = self.state.targetctx.subtarget(get_executable=_uncallable)


def _uncallable(library: Any, description: Any, environment: Any) -> Any:
    return _dynfunc.make_function(
        description.lookup_module(), description.qualname, "", 0, environment, (library,)
    )
