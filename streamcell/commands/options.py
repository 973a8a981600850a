"""Options that several commands share."""

from __future__ import annotations

import os
import re
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from streamcell.stream.errors import InputError, SettingError

if TYPE_CHECKING:
    from streamcell.connectors.kafka.settings import Kafka

Result = TypeVar("Result")
_SETTING = re.compile(r"(?:(?:the|a) time's )?`([a-z_]+)`(?: to true or false)?")

Brokers = Annotated[str | None, typer.Option(help="HOST:PORT, comma-separated. [default: 127.0.0.1:9092]")]
KafkaConfig = Annotated[Path | None, typer.Option(help="Connect as this pipeline's [kafka] table says.")]
Config = Annotated[Path, typer.Argument(help="The pipeline's TOML file.")]
FlowName = Annotated[str, typer.Argument(help="The flow's name.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")]


def check_output(path: Path, overwrite: bool, others: Sequence[Path | None] = ()) -> None:
    """Refuse before the work, not after it. `others` are the command's other files."""
    if any(other and other.resolve() == path.resolve() for other in others):
        raise InputError(f"{path} is given twice; an output needs a file of its own")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no such folder")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is read-only")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; move it away, or pass --overwrite")


@contextmanager
def naming_options(**options: str) -> Iterator[None]:
    """Messages name a configuration's settings. This puts the command's option in place of each."""

    def option(setting: str) -> str:
        return options.get(setting, f"--{setting.replace('_', '-')}")

    try:
        yield
    except SettingError as error:
        setting = re.split(r"\W", error.where)[0]
        raise InputError((setting and option(setting)) + error.problem) from None
    except InputError as error:
        raise InputError(_SETTING.sub(lambda found: option(found[1]), str(error))) from None


def run_async(work: Coroutine[Any, Any, Result]) -> Result:
    import asyncio

    return asyncio.run(work)


def kafka_from(brokers: str | None, config: Path | None) -> Kafka:
    from streamcell.connectors.kafka.settings import Kafka

    if config is None:
        try:
            return Kafka(brokers=(brokers or "127.0.0.1:9092").split(","))
        except InputError:
            raise InputError("--brokers must be HOST:PORT, with commas between several") from None
    if brokers:
        raise InputError("give --brokers or --config, not both")
    from streamcell.config import load_pipeline

    if (kafka := load_pipeline(config).kafka) is None:
        raise InputError(f"{config} has no [kafka] table")
    return kafka
