"""An SQL expression over a record's fields. SQLGlot parses it, and Polars evaluates it.

Records have no declared types, and a type taken from a batch's values would make a result depend on the batch.
So the expression alone says how each field is read: as a number in `a + 1`, as text in `grade = 'A'`.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import polars as pl
from polars import Expr
from sqlglot import exp

from streamcell.operators.shaping.functions import (
    COUNT,
    FIELD,
    FUNCTIONS,
    NUMBER,
    TEXT,
    TIME,
    TRUTH,
    WORD,
    Kind,
    in_zone,
    whole,
)
from streamcell.operators.shaping.syntax import (
    Node,
    branches_of,
    common_kind,
    field_name,
    interval_of,
    kind_of,
    parsed,
    why_no_function,
    why_not,
)
from streamcell.stream.errors import InputError, shown
from streamcell.stream.times import TimeField

TYPES = {NUMBER: pl.Float64, TIME: pl.Float64, TEXT: pl.String, TRUTH: pl.Boolean, FIELD: pl.Int32}

_ARITHMETIC: dict[type, Callable[[Expr, Expr], Expr]] = {
    exp.Add: operator.add,
    exp.Sub: operator.sub,
    exp.Mul: operator.mul,
    exp.Div: operator.truediv,
    exp.Mod: FUNCTIONS["mod"].apply,
    exp.BitwiseAnd: lambda a, b: whole(a) & whole(b),
    exp.BitwiseOr: lambda a, b: whole(a) | whole(b),
}
_COMPARISONS: dict[type, Callable[[Expr, Expr], Expr]] = {
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
}
_QUOTED_TIMES = TimeField(field="time", zone="UTC")


class Expression:
    def __init__(self, text: str, kind: Kind | None = None) -> None:
        self.readings: dict[tuple[str, Kind], None] = {}
        """Each field that it reads, and as what."""
        self.fields: list[str] = []
        self._passed_over: dict[tuple[str, Kind], None] = {}
        self.tested: set[str] = set()
        """The fields whose null it sees to itself, with `coalesce` or IS NULL."""
        self._is_passing_over = self._is_testing = False
        try:
            tree = parsed(text)
            self.kind = kind or kind_of(tree) or FIELD
            self.polars = self._unchecked(tree, self.kind)
            """A number that it gives may not be finite."""
            example = {
                column_name(*reading): pl.Series([1]).cast(TYPES[reading[1]]) for reading in self.readings
            }
            pl.DataFrame(example).select(self.polars)
        except RecursionError:
            raise InputError("it is nested too deeply") from None
        except (pl.exceptions.PolarsError, ValueError) as error:
            raise InputError(str(error).partition("\n")[0]) from None

    @property
    def passed_over(self) -> list[tuple[str, Kind]]:
        """The readings whose null may give a value unasked, as that of a CASE's condition gives the ELSE."""
        return [reading for reading in self._passed_over if reading[0] not in self.tested]

    def _as(self, node: Node, kind: Kind) -> Any:
        """A value of this kind. A number that is not finite is null, for NaN would pass any lower limit."""
        value = self._unchecked(node, kind)
        if kind in (NUMBER, TIME) and not isinstance(node.unnest(), exp.Column | exp.Literal | exp.Null):
            return pl.when(value.is_finite()).then(value)
        return value

    def _unchecked(self, node: Node, kind: Kind) -> Any:
        while isinstance(node, exp.Paren):
            node = node.this
        own = kind_of(node)
        if kind in (WORD, COUNT):
            if isinstance(node, exp.Literal) and (node.is_string if kind is WORD else node.is_int):
                return node.this if kind is WORD else min(int(node.this), 2**31)
        elif isinstance(node, exp.Column | exp.Dot):
            return self._field(field_name(node), kind)
        elif isinstance(node, exp.Null):
            return pl.lit(None, TYPES[kind])
        elif isinstance(node, exp.Literal) and node.is_string and kind is TIME:
            if isinstance(instant := _QUOTED_TIMES.milliseconds([node.this])[0], InputError):
                raise InputError(f"{node.sql()} is not a time; write it as ISO 8601")
            return pl.lit(instant, pl.Int64)
        elif own in (kind, None) or {own, kind} == {NUMBER, TIME}:
            return self._build(node, own or kind)
        elif own is TRUTH and kind is NUMBER:
            return self._build(node, own).cast(pl.Int64)
        raise InputError(f"{shown(node.sql())} is {(own or FIELD).value}, where {kind.value} is needed")

    def _field(self, name: str, kind: Kind) -> Expr:
        if name not in self.fields:
            self.fields.append(name)
        self.readings[name, kind] = None
        if self._is_testing:
            self.tested.add(name)
        elif self._is_passing_over:
            self._passed_over[name, kind] = None
        value = pl.col(column_name(name, kind))
        return value * 0 + self.fields.index(name) if kind is FIELD else value

    @contextmanager
    def _within(self, mode: str) -> Iterator[None]:
        before = getattr(self, mode)
        setattr(self, mode, True)
        yield
        setattr(self, mode, before)

    def _operand(self, node: Node, kind: Kind = NUMBER) -> Expr:
        """As a float. Polars plans each cast and each check anew for every batch, so none is added without need."""
        node = node.unnest()
        if isinstance(node, exp.Literal) and not node.is_string:
            return pl.lit(float(node.this), pl.Float64)
        value: Expr = self._unchecked(node, kind)
        function = isinstance(node, exp.Anonymous) and FUNCTIONS.get(node.name.lower())
        is_float = isinstance(node, exp.Column | exp.Add | exp.Sub | exp.Mul | exp.Div) or (
            function and function.arguments[:1] == (NUMBER,)
        )
        return value if is_float else value.cast(pl.Float64)

    def _build(self, node: Node, kind: Kind) -> Any:
        match node:
            case exp.Literal() if node.is_string:
                return pl.lit(node.this)
            case exp.Literal():
                return (
                    pl.lit(int(node.this), pl.Int64)
                    if node.is_int and len(node.this) < 16
                    else pl.lit(float(node.this))
                )
            case exp.Boolean():
                return pl.lit(node.this)
            case exp.Neg():
                return -self._unchecked(node.this, NUMBER)
            case exp.Interval():
                return pl.lit(interval_of(node), pl.Float64)
            case _ if type(node) in _ARITHMETIC:
                # A field is a time beside an interval, and where one time is taken from another.
                left, right = node.this, node.expression
                is_time = isinstance(right.unnest(), exp.Interval) or (
                    isinstance(node, exp.Sub) and kind_of(right) is TIME
                )
                return _ARITHMETIC[type(node)](
                    self._operand(left, TIME if is_time else NUMBER), self._operand(right)
                )
            case _ if type(node) in _COMPARISONS:
                return self._compare(type(node), node.this, node.expression)
            case exp.Between():
                low, high = node.args["low"], node.args["high"]
                return self._compare(exp.GTE, node.this, low) & self._compare(exp.LTE, node.this, high)
            case exp.In() if node.expressions:
                return pl.any_horizontal(
                    self._compare(exp.EQ, node.this, other) for other in node.expressions
                )
            case exp.And() | exp.Or():
                left, right = self._as(node.this, TRUTH), self._as(node.expression, TRUTH)
                return left & right if isinstance(node, exp.And) else left | right
            case exp.Not():
                return ~self._as(node.this, TRUTH)
            case exp.Is():
                with self._within("_is_testing"):
                    if isinstance(node.expression, exp.Null):
                        test = self._as(node.this, kind_of(node.this) or FIELD).is_null()
                    else:
                        test = self._as(node.this, TRUTH).eq_missing(self._as(node.expression, TRUTH))
                return ~test if node.args.get("negate") else test
            case exp.Like() | exp.ILike():
                parts = (
                    {"%": ".*", "_": "."}.get(c) or pl.escape_regex(c)
                    for c in self._as(node.expression, WORD)
                )
                flags = "(?is)" if isinstance(node, exp.ILike) else "(?s)"
                test = self._as(node.this, TEXT).str.contains(f"{flags}^{''.join(parts)}$")
                return ~test if node.args.get("negate") else test
            case exp.DPipe():
                return self._text(node.this) + self._text(node.expression)
            case exp.Case() | exp.If():
                return self._case(node, kind)
            case exp.Cast():
                return self._cast(node, kind)
            case exp.Extract():
                return FUNCTIONS["date_part"].apply(node.name, self._as(node.expression, TIME))
            case exp.AtTimeZone():
                return in_zone(self._as(node.this, TIME), self._as(node.args["zone"], WORD))
            case exp.Anonymous():
                return self._call(node.name.lower(), node.expressions, kind)
        raise InputError(why_not(node))

    def _compare(self, how: type, left: Node, right: Node) -> Expr:
        """Two fields are compared as numbers; for equality, as text if either is no number."""
        compare, kind = _COMPARISONS[how], common_kind([left, right])
        if kind or how not in (exp.EQ, exp.NEQ):
            return compare(self._as(left, kind or NUMBER), self._as(right, kind or NUMBER))
        as_texts = compare(self._as(left, TEXT), self._as(right, TEXT))
        passed_over = self._passed_over.copy()
        as_numbers = compare(self._as(left, NUMBER), self._as(right, NUMBER))
        self._passed_over = passed_over
        return pl.coalesce(as_numbers, as_texts)

    def _case(self, node: Node, kind: Kind) -> Any:
        chain: Any = pl
        for condition, result in branches_of(node):
            if condition is None:
                return chain.otherwise(self._unchecked(result, kind))
            with self._within("_is_passing_over"):
                is_met = self._as(condition, TRUTH)
            chain = chain.when(is_met).then(self._unchecked(result, kind))
        return chain.otherwise(None)

    def _text(self, node: Node) -> Any:
        own = kind_of(node) or TEXT
        value = self._as(node, own).cast(pl.String)
        return value.str.strip_suffix(".0") if own in (NUMBER, TIME) else value

    def _cast(self, node: Node, kind: Kind) -> Any:
        """What cannot be cast is null."""
        own = kind_of(node.this)
        if kind is TEXT:
            return self._text(node.this)
        if kind is NUMBER and own is TEXT:
            value = self._as(node.this, TEXT).str.strip_chars().cast(pl.Float64, strict=False)
        elif kind is TRUTH and own is NUMBER:
            return self._as(node.this, NUMBER) != 0
        else:
            value = self._as(node.this, kind)
        if node.to.this == exp.DataType.Type.DATE:
            return FUNCTIONS["date_trunc"].apply("day", value)
        return whole(value) if node.to.this in exp.DataType.INTEGER_TYPES else value

    def _call(self, name: str, arguments: list[Node], kind: Kind) -> Any:
        if name in ("coalesce", "ifnull") and arguments:
            with self._within("_is_testing"):
                firsts = [self._as(argument, kind) for argument in arguments[:-1]]
            return pl.coalesce(*firsts, self._as(arguments[-1], kind))
        if name == "nullif" and len(arguments) == 2:
            value = self._as(arguments[0], kind)
            return pl.when(value.ne_missing(self._as(arguments[1], kind))).then(value)
        if name in ("greatest", "least", "concat") and arguments:
            with self._within("_is_passing_over"):
                if name == "concat":
                    return pl.concat_str(map(self._text, arguments), ignore_nulls=True)
                values = [self._as(argument, kind) for argument in arguments]
            return pl.max_horizontal(values) if name == "greatest" else pl.min_horizontal(values)
        function = FUNCTIONS.get(name)
        if not function:
            raise InputError(why_no_function(name))
        if not 0 <= len(function.arguments) - len(arguments) <= function.optional:
            takes = ", ".join(kind.value for kind in function.arguments) or "nothing"
            raise InputError(f"{name} takes {takes}" + "; or use ln or log10" * (name == "log"))
        pairs = zip(arguments, function.arguments, strict=False)
        return function.apply(*(self._operand(a) if k is NUMBER else self._as(a, k) for a, k in pairs))


def column_name(field: str, kind: Kind) -> str:
    return f"{kind.name} {field}"
