"""The SQL of an expression: its syntax tree, the kind of value that each part gives, and what is refused."""

import difflib
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import sqlglot
from sqlglot import exp

from streamcell.operators.shaping.functions import FUNCTIONS, MILLISECONDS, NUMBER, TEXT, TIME, TRUTH, Kind
from streamcell.stream.errors import InputError, shown

LONGEST = 10_000
Node = Any

_OF_THE_CLOCK = re.compile(r"now|today|random|rand|uuid|getdate|sysdate|current_\w+|localtime(stamp)?")
_OF_THE_BATCH = re.compile(
    r"sum|avg|mean|min|max|count|median|std\w*|var\w*|first\w*|last\w*|lag|lead|row_number"
)
_SAME_ON_REPLAY = "a result must be the same when its record is run again"


class _PlainSQL(sqlglot.Dialect):
    """Functions stay as they are written, and are not turned into those of some database."""

    class Parser(sqlglot.parser.Parser):
        FUNCTIONS: ClassVar[dict[str, Any]] = {}
        FUNCTION_PARSERS: ClassVar[dict[str, Any]] = {
            name: sqlglot.parser.Parser.FUNCTION_PARSERS[name] for name in ("CAST", "TRY_CAST", "EXTRACT")
        }


def parsed(text: str) -> Node:
    if len(text) > LONGEST:
        raise InputError(f"it is longer than the limit of {LONGEST:,} characters")
    try:
        return sqlglot.parse_one(text, dialect=_PlainSQL)
    except sqlglot.errors.SqlglotError as error:
        place = next((own["highlight"] for own in getattr(error, "errors", [])), None)
        raise InputError(
            f"it is not an SQL expression{f' at {place!r}' if place else ''}; put text in single quotes, and a "
            'field\'s name in double ones if it has spaces or signs, as in "FIC-101"'
        ) from None


def kind_of(node: Node) -> Kind | None:
    """None for a field or a null, which are whatever their place needs."""
    match node:
        case exp.Paren():
            return kind_of(node.this)
        case exp.Column() | exp.Dot():
            return TIME if field_name(node) == "_time" else None
        case exp.Null():
            return None
        case exp.Literal():
            return TEXT if node.is_string else NUMBER
        case exp.Add() | exp.Sub():
            sides = [node.this, node.expression]
            is_moved = any(isinstance(side.unnest(), exp.Interval) for side in sides)
            return TIME if is_moved or list(map(kind_of, sides)).count(TIME) == 1 else NUMBER
        case exp.Cast():
            return _kind_of_type(node.to)
        case exp.AtTimeZone():
            return TIME
        case exp.DPipe():
            return TEXT
        case exp.Case() | exp.If():
            return common_kind([result for _, result in branches_of(node)])
        case exp.Anonymous() if node.name.lower() in ("coalesce", "ifnull"):
            return common_kind(node.expressions)
        case exp.Anonymous() if node.name.lower() in ("nullif", "greatest", "least"):
            return common_kind(node.expressions) or NUMBER
        case exp.Anonymous():
            name = node.name.lower()
            return TEXT if name == "concat" else FUNCTIONS[name].result if name in FUNCTIONS else NUMBER
    return TRUTH if isinstance(node, exp.Predicate | exp.Connector | exp.Not | exp.Boolean) else NUMBER


def common_kind(nodes: Sequence[Node]) -> Kind | None:
    kinds = set(map(kind_of, nodes))
    return next((kind for kind in (TIME, NUMBER, TRUTH, TEXT) if kind in kinds), None)


def field_name(node: Node) -> str:
    parts = node.parts
    if not all(isinstance(part, exp.Identifier) for part in parts):
        raise InputError(
            f"{shown(node.sql())} is no field's name; if it is meant as one, put it in double quotes"
        )
    name = ".".join(part.name for part in parts)
    if name.lower() in ("localtime", "localtimestamp", "sysdate"):
        raise InputError(f"{name} depends on the clock, and {_SAME_ON_REPLAY}; use _time")
    return name


def branches_of(node: Node) -> list[tuple[Node | None, Node]]:
    """The conditions and their results; None for ELSE."""
    if isinstance(node, exp.If):
        branches, other = [(node.this, node.args["true"])], node.args.get("false")
    else:
        branches, other = (
            [(when.this, when.args["true"]) for when in node.args["ifs"]],
            node.args.get("default"),
        )
        if node.this:
            branches = [
                (exp.EQ(this=node.this.copy(), expression=v.copy()), result) for v, result in branches
            ]
    return [*branches, (None, other)] if other else [*branches]


def _kind_of_type(kind: Node) -> Kind:
    types = exp.DataType
    for names, found in (
        (types.NUMERIC_TYPES, NUMBER),
        (types.TEXT_TYPES, TEXT),
        ({types.Type.BOOLEAN}, TRUTH),
    ):
        if kind.this in names:
            return found
    if kind.this.name.startswith(("TIMESTAMP", "DATE")):
        return TIME
    raise InputError(f"a cast can be to DOUBLE, INTEGER, TEXT, BOOLEAN, TIMESTAMP or DATE, not {kind.sql()}")


def interval_of(node: Node) -> float:
    unit = node.text("unit").lower().removesuffix("s")
    if unit not in MILLISECONDS or not isinstance(node.this, exp.Literal):
        raise InputError(
            f"an interval is a number and one of {', '.join(MILLISECONDS)}, as in INTERVAL '5 minutes'"
        )
    return float(node.this.this) * MILLISECONDS[unit]


def why_not(node: Node) -> str:
    if type(node).__name__.startswith(("Current", "Localtime")):
        return why_no_function(node.sql().lower())
    if isinstance(node, exp.Window | exp.Subquery | exp.Select | exp.In):
        return f"{shown(node.sql())} depends on other records, and {_SAME_ON_REPLAY} in any batch"
    if isinstance(node, exp.BitwiseXor):
        return "^ is no power in SQL; write power(a, b)"
    if isinstance(node, exp.Alias):
        return (
            f"{shown(node.alias)} is not expected there; put a field's name in double quotes if it has spaces"
        )
    return f"{shown(node.sql())} cannot be used in an expression"


def why_no_function(name: str) -> str:
    if _OF_THE_CLOCK.match(name):
        return f"{name} depends on the clock or on chance, and {_SAME_ON_REPLAY}; the record's time is _time"
    if _OF_THE_BATCH.fullmatch(name):
        other = {"min": "least(a, b)", "max": "greatest(a, b)"}.get(name, "an `assemble` step")
        return f"{name} depends on other records, and {_SAME_ON_REPLAY} in any batch; use {other}"
    near = difflib.get_close_matches(
        name, [*FUNCTIONS, "coalesce", "nullif", "greatest", "least", "concat"], n=1
    )
    return f"there is no function {name}" + (f"; did you mean {near[0]}?" if near else "")
