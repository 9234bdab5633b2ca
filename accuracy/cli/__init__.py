"""The `accuracy` command.

Each module here whose name has no leading underscore is one subcommand: its Typer-annotated
function `command`. It imports heavy libraries inside that function, so `--help` loads no torch.
"""

from __future__ import annotations

import errno
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial, wraps
from importlib import import_module
from typing import Annotated, Any

import typer

from accuracy.cli._output import complain
from accuracy.cli._session import Session, entered, on_console, serve
from accuracy.errors import AccuracyError
from accuracy.version import __version__

BAD_INPUT = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status.

    >>> main(["--version"])
    accuracy ...
    0
    """
    if arguments is None:  # the process is this command's own
        arguments = sys.argv[1:]
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
        os.dup2(2, 1)  # what native code prints goes to standard error
    return _run(on_console(list(arguments)))


def _run(session: Session) -> int:
    try:
        with entered(session):
            typer.main.get_command(build_app()).main(session.arguments, prog_name="accuracy")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            raise
        return stop.code or 0
    return 0


_serve = partial(serve, _run)


def build_app() -> typer.Typer:
    """The Typer application with every subcommand."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_root)
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            command = import_module(f"{__name__}.{module.name}").command
            app.command(module.name)(_with_one_line_errors(command))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"accuracy {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Measure PyTorch programs against their true values: who is wrong, where and why."""


def _with_one_line_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            with redirect_stdout(sys.stderr):  # Standard output holds the result alone.
                command(*args, **kwargs)
        except SystemExit as error:
            complain(f"error: the function called exit({error.code!r}), so there is no result")
            raise typer.Exit(BAD_INPUT) from error
        except (AccuracyError, OSError) as error:
            if isinstance(error, OSError) and error.errno == errno.EPIPE:
                raise  # Typer ends quietly when the reader of a pipe has left.
            complain(f"error: {error}")
            raise typer.Exit(BAD_INPUT) from error

    return guarded
