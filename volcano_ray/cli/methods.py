"""Turns methods' options into flags: the built-in ones always, and a user's once it is named."""

import inspect
import os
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
    flags, methods = {}, list(methods)
    for method in methods:
        for name, each in method.parameters.items():
            owners = ", ".join(dict.fromkeys(m.name for m in methods if name in m.parameters))
            is_switch = each.kind is bool and not each.container
            kind = "|".join(map(str, each.choices)) or each.kind.__name__
            option = typer.Option(
                f"{flag(name)}/{flag(f'no_{name}')}" if is_switch else flag(name),
                help=f"{owners}: {each.help}".replace("[", r"\["),
                metavar=None if is_switch else f"<{kind if each.is_online else 'path'}>",
                rich_help_panel="Method",
            )
            flags[name] = keyword(PREFIX + name, bool if is_switch else str, option)
    return list(flags.values())


def mode_names(given: str) -> list[str]:
    """The modes of a list with commas. A file's own name may hold one."""
    is_one = os.path.isfile(given.rpartition(":")[0])
    return [given] if is_one else [name.strip() for name in given.split(",")]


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
        given = parser.parse_args(list(args))[0].get("mode", ())
        names = [name for each in given for name in mode_names(each)]
        if len(names) > len(given) and self.name != "eval":
            raise InputError("only `eval` takes several modes with commas")
        modes = list(map(load_mode, names))

        def extra(**_: Any) -> None: ...

        own = [method for mode in modes for method in mode.methods if not method.is_built_in]
        if flags := option_flags(own):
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
