"""Tuples of arrays that kernels take by reference, and two cheap ways to call a kernel.

numba finds the type of each array in each call, copies its description, and hands that on word by word to every
inner kernel. For a model of thirty arrays this costs more than a row's arithmetic, and much of the time to compile.
A bundle is the address of the Python tuple instead, and a kernel reads a member from it where it is used.

A parameter is a bundle if its annotation is a named tuple, and a row of bundles if it is `tuple[That, ...]`. Any tuple
in that order may be passed. Its members are C-ordered arrays, bundles, or `object`, which is only handed on.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
    unbox,
)

from streamcell.operators.simd import intrinsic
from streamcell.stream.jit import quick

# mypy: allow-untyped-decorators

Result = TypeVar("Result")

_POINTER, _INT, _WORD = cgutils.voidptr_t, ir.IntType(32), cgutils.intp_t
_MISFIT = "a kernel was given an array of another type, rank or order than it was compiled for"

# Offsets in bytes, as the C interfaces of Python and NumPy lay their objects out.
_STEP, _HEAD = tuple.__itemsize__, object.__basicsize__
_TYPE, _LENGTH, _ITEMS = _HEAD - _STEP, _HEAD, tuple.__basicsize__
_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = (_HEAD + _STEP * place for place in (0, 1, 2, 5, 6))
_DTYPE_NUMBER = _HEAD + _STEP + 4
_IS_C_ORDERED, _IS_TUPLE = 1, 1 << 26
_dispatcher: Any = functools.cache(quick)
binding.add_symbol("streamcell_ndarray", id(np.ndarray))


class Bundle(types.Type):
    def __init__(self, name: str, members: tuple[tuple[str, Any], ...]) -> None:
        self.members = members
        super().__init__(name)

    @property
    def key(self) -> Any:
        return self.name, self.members


class Bundles(types.Type):
    def __init__(self, item: Bundle) -> None:
        self.item = item
        super().__init__(f"{item.name}s")

    @property
    def key(self) -> Any:
        return self.item


register_model(Bundle)(models.OpaqueModel)
register_model(Bundles)(models.OpaqueModel)


def type_of(value: Any, annotation: Any) -> Any:
    if annotation is object:
        return types.voidptr
    if get_origin(annotation) is tuple:
        return Bundles(type_of(value[0], get_args(annotation)[0]))
    if hasattr(annotation, "_fields"):
        pairs = zip(get_type_hints(annotation).items(), value, strict=True)
        return Bundle(annotation.__name__, tuple((name, type_of(each, hint)) for (name, hint), each in pairs))
    if isinstance(value, np.ndarray):
        return types.Array(numba.from_dtype(value.dtype), value.ndim, "C")
    return numba.typeof(annotation(0))


def direct(function: Callable[..., Result]) -> Callable[..., Result]:
    """A `quick` kernel of bundles and numbers, compiled for its first call. Later ones must have the same types."""
    dispatcher: Any = _dispatcher(function)
    entry: Any = None

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal entry
        if entry is None:
            entry = dispatcher.compile(_signature(function, arguments))
        return entry(*arguments)

    return call


def address_of(function: Callable[..., Any], *examples: Any) -> int:
    """Compile `function` as a `quick` kernel for such arguments. A kernel can then `call_at` the result."""
    dispatcher, kinds = _dispatcher(function), _signature(function, examples)
    dispatcher.compile(kinds)
    result = dispatcher.overloads[kinds]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


@intrinsic
def call_at(_: Any, address: Any, arguments: Any) -> Any:
    """The kernel must return a bool and raise nothing, and nothing checks that `arguments` have its types."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        kind = context.call_conv.get_function_type(types.boolean, arguments.types)
        function, given = (
            builder.inttoptr(values[0], kind.as_pointer()),
            cgutils.unpack_tuple(builder, values[1]),
        )
        return context.call_conv.call_function(builder, function, types.boolean, arguments.types, given)[1]

    return types.boolean(address, arguments), generate


def _signature(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    hints = (parameter.annotation for parameter in inspect.signature(function).parameters.values())
    return tuple(type_of(*pair) for pair in zip(arguments, hints, strict=True))


def _read(builder: Any, start: Any, offset: Any, kind: Any = _POINTER) -> Any:
    place = builder.gep(start, [_WORD(offset) if isinstance(offset, int) else offset])
    value = builder.load(builder.bitcast(place, kind.as_pointer()))
    # So that LLVM keeps it in a register, whatever the kernel writes meanwhile.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@infer_getattr
class _Members(AttributeTemplate):
    key = Bundle

    def generic_resolve(self, bundle: Bundle, name: str) -> Any:  # type: ignore[override]
        return dict(bundle.members).get(name)


@lower_getattr_generic(Bundle)
def _member(context: Any, builder: Any, bundle: Bundle, value: Any, name: str) -> Any:
    place, kind = next((place, kind) for place, (own, kind) in enumerate(bundle.members) if own == name)
    member = _read(builder, value, _ITEMS + _STEP * place)
    if not isinstance(kind, types.Array):
        return member
    item, lengths = context.get_data_type(kind.dtype), _read(builder, member, _SHAPE)
    size, count = _WORD(context.get_abi_sizeof(item)), _WORD(1)
    shape: list[Any] = []
    strides: list[Any] = []
    for axis in reversed(range(kind.ndim)):
        shape.insert(0, _read(builder, lengths, _STEP * axis, _WORD))
        strides.insert(0, builder.mul(count, size))
        count = builder.mul(count, shape[0])
    model = context.data_model_manager[kind]
    array = model.get_value_type()(None)
    for field, content in {
        "data": _read(builder, member, _DATA, item.as_pointer()),
        "nitems": count,
        "itemsize": size,
        "shape": cgutils.pack_array(builder, shape),
        "strides": cgutils.pack_array(builder, strides),
    }.items():
        array = model.set(builder, array, content, field)
    return array


def _fits(builder: Any, kind: Any, value: Any) -> Any:
    """Whether an object may be read as `kind`. Of a row of bundles, each is checked when it is taken."""
    answer, end = cgutils.alloca_once_value(builder, cgutils.false_bit), builder.append_basic_block()
    ndarray = builder.module.globals.get("streamcell_ndarray") or ir.GlobalVariable(
        builder.module, ir.IntType(8), "streamcell_ndarray"
    )
    flags_of = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_WORD, [_POINTER]), "PyType_GetFlags"
    )

    def require(found: Any, wanted: Any) -> None:
        rest = builder.append_basic_block()
        builder.cbranch(builder.icmp_unsigned("==", found, wanted), rest, end)
        builder.position_at_end(rest)

    def check(kind: Any, value: Any) -> None:
        if isinstance(kind, types.Array):
            number = np.dtype(np.void if isinstance(kind.dtype, types.Record) else kind.dtype.name).num
            require(_read(builder, value, _TYPE), ndarray)
            require(_read(builder, value, _RANK, _INT), _INT(kind.ndim))
            require(
                builder.and_(_read(builder, value, _FLAGS, _INT), _INT(_IS_C_ORDERED)), _INT(_IS_C_ORDERED)
            )
            require(_read(builder, _read(builder, value, _DTYPE), _DTYPE_NUMBER, _INT), _INT(number))
        elif isinstance(kind, Bundle | Bundles):
            flags = builder.call(flags_of, [_read(builder, value, _TYPE)])
            require(builder.and_(flags, _WORD(_IS_TUPLE)), _WORD(_IS_TUPLE))
        if isinstance(kind, Bundle):
            require(_read(builder, value, _LENGTH, _WORD), _WORD(len(kind.members)))
            for place, (_, member) in enumerate(kind.members):
                check(member, _read(builder, value, _ITEMS + _STEP * place))

    check(kind, value)
    builder.store(cgutils.true_bit, answer)
    builder.branch(end)
    builder.position_at_end(end)
    return builder.load(answer)


@unbox(Bundle)
@unbox(Bundles)
def _unbox(kind: Any, value: Any, c: Any) -> NativeValue:
    is_error = c.builder.not_(_fits(c.builder, kind, value))
    with cgutils.if_unlikely(c.builder, is_error):
        c.pyapi.err_set_string("PyExc_TypeError", _MISFIT)
    return NativeValue(value, is_error)


type_callable(len)(lambda _: lambda row: types.intp if isinstance(row, Bundles) else None)
lower_builtin(len, Bundles)(
    lambda _context, builder, _signature, values: _read(builder, values[0], _LENGTH, _WORD)
)
type_callable(operator.getitem)(lambda _: lambda row, place: row.item if isinstance(row, Bundles) else None)


@lower_builtin(operator.getitem, Bundles, types.Integer)
def _item(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    row, place = values[0], context.cast(builder, values[1], signature.args[1], types.intp)
    with cgutils.if_unlikely(
        builder, builder.icmp_unsigned(">=", place, _read(builder, row, _LENGTH, _WORD))
    ):
        context.call_conv.return_user_exc(builder, IndexError, ("a row of bundles is too short",))
    item = _read(builder, row, builder.add(_WORD(_ITEMS), builder.mul(_WORD(_STEP), place)))
    with cgutils.if_unlikely(builder, builder.not_(_fits(builder, signature.return_type, item))):
        context.call_conv.return_user_exc(builder, TypeError, (_MISFIT,))
    return item
