"""The log on standard error: one line for each event, as text or JSON, without secrets."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import orjson

from streamcell.monitoring.settings import Logging
from streamcell.stream.errors import StreamcellError

_ADDRESS_SECRETS = re.compile(r"(?<=://)\S*(?=@)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_COLOURS = {"debug": "2", "warning": "33", "error": "31", "critical": "31"}


def configure_logging(settings: Logging, secrets: Iterable[str] = (), worker: int | None = None) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(settings, secrets, worker))
    level = logging.getLevelNamesMapping()[settings.level.upper()]
    # Other libraries are heard from warnings up: numba alone has thousands of debug lines.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("streamcell").setLevel(level)
    is_debug = level == logging.DEBUG
    logging.getLogger("aiokafka").setLevel(logging.DEBUG if is_debug else logging.CRITICAL)
    # Below this it prints whole requests, a SASL password among them.
    logging.getLogger("aiokafka.conn").setLevel(logging.INFO if is_debug else logging.CRITICAL)
    # It quotes a malformed request, whose headers may hold the page's token.
    logging.getLogger("aiohttp.server").addFilter(_is_about_our_handler)


@contextmanager
def failures_logged(settings: Logging | None) -> Iterator[None]:
    """Sends what ends the process through the log, so that it is masked, and JSON where the log is."""
    log = logging.getLogger("streamcell")
    try:
        yield
    except (StreamcellError, OSError) as error:
        if not settings or settings.format == "text":
            raise  # the command line prints it as one line
        log.error("%s", error)
        sys.exit(1)
    except Exception:
        log.exception("an unexpected error ended the run; the next goes on from the last commit")
        sys.exit(1)


def _is_about_our_handler(record: logging.LogRecord) -> bool:
    return not (record.exc_info and type(record.exc_info[1]).__module__ == "aiohttp.http_exceptions")


class _Formatter(logging.Formatter):
    def __init__(self, settings: Logging, secrets: Iterable[str], worker: int | None) -> None:
        super().__init__()
        self._is_json = settings.format == "json"
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._worker = worker

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        level = record.levelname.lower()
        message = self._masked(record.getMessage())
        trace = self._masked(self.formatException(record.exc_info)) if record.exc_info else None
        if self._is_json:
            fields = {
                "time": moment.isoformat(timespec="milliseconds"),
                "level": level,
                "logger": record.name,
                "worker": self._worker,
                "message": message,
                "exception": trace,
            }
            return orjson.dumps({name: value for name, value in fields.items() if value is not None}).decode()
        # A record's own text must not start a line of its own, or drive the terminal.
        message = _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), message)
        label = f"{level:7}"
        if level in _COLOURS and sys.stderr.isatty():
            label = f"\x1b[{_COLOURS[level]}m{label}\x1b[0m"
        origin = "" if self._worker is None else f"[worker {self._worker}] "
        if record.name.partition(".")[0] != "streamcell":
            origin += f"{record.name}: "
        line = f"{moment.astimezone():%Y-%m-%d %H:%M:%S} {label} {origin}{message}"
        return f"{line}\n{trace}" if trace else line

    def _masked(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return _ADDRESS_SECRETS.sub("***", text).encode(errors="backslashreplace").decode()
