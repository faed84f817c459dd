"""`hipserve serve`, with an option and a variable for each field of `Settings`."""

import dataclasses
import difflib
import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from hipserve.settings import Bytes, Settings, StartError

VARIABLES = {field.name: f"HIPSERVE_{field.name.upper()}" for field in dataclasses.fields(Settings)}
METAVARS: dict[Any, str] = {Bytes: "SIZE", int: "N", float: "SECONDS", Path | None: "PATH"}
KEYWORD = inspect.Parameter.KEYWORD_ONLY
UNITS = {
    "": 1,
    **{unit: 1000**n for n, unit in enumerate("kmgt", 1)},
    **{f"{unit}i": 1024**n for n, unit in enumerate("kmgt", 1)},
}


def serve(until_stdin_closes: bool, **options: Any) -> None:
    """Run the service. SIGTERM drains it."""
    settings = settings_from(options)
    from hipserve.api import server

    server.serve(settings, lifeline=sys.stdin.fileno() if until_stdin_closes else None)


def settings_from(options: dict[str, Any]) -> Settings:
    for name in os.environ:
        if name.startswith("HIPSERVE_") and not name.startswith("HIPSERVE_TEST_") and name not in VARIABLES.values():
            guess = difflib.get_close_matches(name, VARIABLES.values(), 1, 0.8)
            advice = f"did you mean {guess[0]}?" if guess else "`hipserve serve --help` lists them"
            raise StartError(f"the variable {name} is not a setting; {advice}")
    lists = {name: values for name, values in options.items() if isinstance(values, list)}
    options |= {
        name: tuple(filter(None, re.split(r"[,\s]", ",".join(values)))) or None for name, values in lists.items()
    }
    return Settings(**{name: value for name, value in options.items() if value is not None})


def option(field: dataclasses.Field[Any]) -> inspect.Parameter:
    """Its value is None where the user gives none."""
    least, most = field.metadata["min"], field.metadata["max"]

    def size(text: str) -> int:
        if not (match := re.fullmatch("([0-9]+(?:[.][0-9]+)?) ?((?:[kmgt]i?)?)b?", text.strip().lower())):
            raise typer.BadParameter(f"{text!r} is not a size, such as 1048576, 512MiB or 2GB")
        if (nbytes := int(float(match[1]) * UNITS[match[2]])) < least:
            raise typer.BadParameter(f"{text} is under the least, {least} bytes")
        return nbytes

    kind: Any = list[str] if field.type == tuple[str, ...] else int if field.type is Bytes else field.type
    details: dict[str, Any] = {"parser": size} if field.type is Bytes else {"min": least, "max": most}
    details["metavar"] = METAVARS.get(field.type, "TEXT")
    help = field.metadata["help"] + (f" Default: {spell(field)}." if field.default else "")
    info = typer.Option(help=help, envvar=VARIABLES[field.name], **details)
    return inspect.Parameter(field.name, KEYWORD, default=None, annotation=Annotated[kind | None, info])


def spell(field: dataclasses.Field[Any]) -> str:
    """A default, as a user would write it."""
    default: Any = field.default
    if field.type is Bytes and default:
        unit = next(unit for unit in ("Gi", "Mi", "Ki") if default % UNITS[unit.lower()] == 0)
        return f"{default // UNITS[unit.lower()]}{unit}B"
    return ",".join(default) if isinstance(default, tuple) else f"{default:g}" if field.type is float else str(default)


def with_settings(command: Callable[..., Any], *more: inspect.Parameter) -> Callable[..., Any]:
    """Typer reads a command's options from its signature."""
    parameters = [*map(option, dataclasses.fields(Settings)), *more]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def settings_from_variables() -> Settings:
    reader = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    reader.command()(with_settings(lambda **options: settings_from(options)))
    return reader([], standalone_mode=False)


LIFELINE = Annotated[bool, typer.Option("--until-stdin-closes", hidden=True)]  # for `hipserve.local()`
with_settings(serve, inspect.Parameter("until_stdin_closes", KEYWORD, default=False, annotation=LIFELINE))
