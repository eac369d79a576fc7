"""Options and usage lines in our own words. Typer's differ from one release to the next, and name its own types."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import typer
from typer.core import TyperCommand

from onnx_cachefix.errors import UsageError

# Typer's class for all bad usage. It has moved from one release to the next, and has no public name.
_Misuse: Any = typer.BadParameter.__base__


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            if not ctx.resilient_parsing:  # as it is for a line that is being completed
                self._require_one_value_each(ctx, args)
            return super().parse_args(ctx, args)
        except _Misuse as error:
            cause, name = error.format_message(), ctx.info_name
            cause += "" if cause.endswith((".", "?")) else "."
            raise UsageError(f"{cause} Usage: {name} {self.options_metavar}. See `{name} --help`.") from error

    def _require_one_value_each(self, ctx: Any, args: list[str]) -> None:
        """Refuse a flag that is given twice, where the parser would keep the last and drop the other."""
        parser: Any = self.make_parser(ctx)
        values, _, given = parser.parse_args(list(args))
        for option in (each for each, count in Counter(given).items() if count > 1):
            name = "/".join([*option.opts, *option.secondary_opts])
            if option.multiple and "=" in option.metavar:
                keys = Counter(each.rpartition("=")[0] for each in dict.fromkeys(values[option.name]))
                if repeated := [key for key, count in keys.items() if key and count > 1]:
                    raise UsageError(f"{name} is given twice for '{repeated[0]}'. Keep the one that you mean.")
            elif not option.multiple and (option.secondary_opts or not option.is_flag):
                raise UsageError(f"{name} is given twice. Keep the one that you mean.")

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [str(self.options_metavar)]


def operand(name: str) -> Any:
    """Return a positional argument. The command's usage line and description explain it."""
    return typer.Argument(metavar=name, hidden=True, readable=False)


def whole_number(description: str) -> Any:
    return typer.Option(metavar="N", parser=_reader(int, "a whole number"), help=description)


def number(name: str, description: str) -> Any:
    return typer.Option(metavar=name, parser=_reader(float, "a number"), help=description, show_default=False)


def one_of(choices: Iterable[str], description: str) -> Any:
    """Return an option whose value the Python API checks."""
    names = list(map(str, choices))
    return typer.Option(metavar="|".join(names), help=description, show_default=False, autocompletion=lambda: names)


def _reader(convert: Callable[[str], object], what: str) -> Callable[[str], object]:
    def read(text: str) -> object:
        try:
            return convert(text)
        except ValueError:
            raise typer.BadParameter(f"'{text}' is not {what}.") from None

    return read
