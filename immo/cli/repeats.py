"""An option that takes one value, and is given several."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption

from immo.utils.terminal import say


class CommandWarningOfRepeats(TyperCommand):
    """It is no refusal, because scripts override an option by giving it again."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, order = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(order).items():
            takes_one = isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
            if takes_one and count > 1 and not ctx.resilient_parsing:
                say(
                    f"Warning: {option.opts[0]} is given {count} times, and takes one value. "
                    f"Only the last is used: {values[str(option.name)]}",
                    "yellow",
                )
        return super().parse_args(ctx, args)
