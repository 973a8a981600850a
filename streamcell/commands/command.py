"""A command that refuses an option given twice. By default the last would win in silence."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple:
                ctx.fail(f"{option.opts[0]} is given {count} times; give it once, and any list as A,B")
        return super().parse_args(ctx, args)
