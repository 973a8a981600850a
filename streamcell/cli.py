"""The `streamcell` command."""

import atexit
import gc
import io
import logging
import sys
from importlib import import_module
from typing import Any, NoReturn

import typer

from streamcell.commands import state
from streamcell.commands.command import Command
from streamcell.process import tune_process
from streamcell.stream.errors import StreamcellError

# Each is the function of the same name in streamcell/commands/<name>.py.
_COMMANDS = ("demo", "run", "check", "backtest", "edges", "feed", "tail", "replay")


def build() -> typer.Typer:
    app = typer.Typer(
        help="A stream engine that learns while it runs.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    train = typer.Typer(
        help="Train a model offline, into a file.", no_args_is_help=True, rich_markup_mode=None
    )
    for group, prefix, names in ((app, "", _COMMANDS), (train, "train_", ("edges", "fuzzy"))):
        for name in names:
            module = import_module(f"streamcell.commands.{prefix}{name}")
            group.command(name, cls=Command)(getattr(module, prefix + name))
    app.add_typer(train, name="train")
    for command in state.app.registered_commands:
        command.cls = Command
    app.add_typer(state.app, name="state")
    return app


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is ours
        tune_process()
        atexit.register(gc.freeze)  # Python's last collections would go through all of numba
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on stderr
    # Its faults reach the user as our own errors.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    try:
        sys.exit(build()(arguments, prog_name="streamcell", standalone_mode=False) or 0)
    except StreamcellError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except typer.Abort:
        _fail("nothing was done")
    except typer.TyperException as error:
        _fail_usage(error)


def _fail_usage(error: Any) -> NoReturn:
    message = error.format_message()
    if message.startswith("Usage:"):  # a group of commands was given none, and lists them
        print(message, file=sys.stderr)
        sys.exit(error.exit_code)
    command = error.ctx.command_path if getattr(error, "ctx", None) else "streamcell"
    _fail(f"{message.rstrip('.')} (see `{command} --help`)", error.exit_code)


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"streamcell: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(status)
