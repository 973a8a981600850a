"""Options that several commands share."""

from __future__ import annotations

import os
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from stream.errors import InputError

if TYPE_CHECKING:
    from connectors.kafka.settings import Kafka

Result = TypeVar("Result")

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


def run_async(work: Coroutine[Any, Any, Result]) -> Result:
    import asyncio

    return asyncio.run(work)


def kafka_from(brokers: str | None, config: Path | None) -> Kafka:
    from pydantic import ValidationError

    from connectors.kafka.settings import Kafka

    if config is None:
        try:
            return Kafka(brokers=(brokers or "127.0.0.1:9092").split(","))
        except ValidationError:
            raise InputError("--brokers must be HOST:PORT, with commas between several") from None
    if brokers:
        raise InputError("give --brokers or --config, not both")
    from streamcell.config import load_pipeline

    if (kafka := load_pipeline(config).kafka) is None:
        raise InputError(f"{config} has no [kafka] table")
    return kafka
