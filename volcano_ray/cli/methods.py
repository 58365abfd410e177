"""Turns methods' options into flags: the built-in ones always, and a user's once it is named."""

import inspect
from collections.abc import Iterable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from volcano_ray.core.errors import InputError
from volcano_ray.core.method import Method
from volcano_ray.core.settings import flag
from volcano_ray.methods import load_mode
from volcano_ray.methods.settings import list_options

PREFIX = "option_"  # of a flag's parameter, since an option may have any name


def option_flags(methods: Iterable[Method]) -> list[inspect.Parameter]:
    """A flag for each option. It takes text, which the option checks as for `--set`."""
    flags = []
    for method in methods:
        for name, each in method.parameters.items():
            is_switch = each.kind is bool and not each.container
            kind = "|".join(map(str, each.choices)) or each.kind.__name__
            option = typer.Option(
                f"{flag(name)}/{flag(f'no_{name}')}" if is_switch else flag(name),
                help=f"{method.name}: {each.help}".replace("[", r"\["),
                metavar=None if is_switch else f"<{kind if each.is_online else 'path'}>",
                rich_help_panel="Method",
            )
            flags.append(keyword(PREFIX + name, bool if is_switch else str, option))
    return flags


def keyword(name: str, kind: Any, option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def give_signature(function: Any, parameters: list[inspect.Parameter]) -> None:
    function.__signature__ = inspect.Signature(parameters)
    function.__annotations__ = {each.name: each.annotation for each in parameters}


class TakesMode(TyperCommand):
    """Reads --mode first, and adds its flags. One that the command already has needs `--set`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parser = self.make_parser(ctx)
        parser.ignore_unknown_options = True
        modes = list(map(load_mode, parser.parse_args(list(args))[0].get("mode", ())))

        def extra(**_: Any) -> None: ...

        own = [method for mode in modes for method in mode.methods if not method.is_built_in]
        if flags := list({each.name: each for each in option_flags(own)}.values()):
            give_signature(extra, flags)
            (app := typer.Typer(add_completion=False)).command()(extra)
            added = typer.main.get_command(app).params
            # An option that a built-in method has too takes over its flag.
            kept = [old for old in self.params if old.name not in {new.name for new in added}]
            taken = {spelling for old in kept for spelling in old.opts} | {"--help"}
            self.params = [*kept, *(new for new in added if taken.isdisjoint(new.opts))]
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            if modes and hasattr(error, "option_name"):
                raise InputError(f"{error.format_message()}\n{list_options(modes[-1])}") from None
            raise
