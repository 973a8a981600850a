import json
import logging
import re

import pytest

from streamcell.monitoring.logs import configure_logging, failures_logged
from streamcell.monitoring.settings import Logging

log = logging.getLogger("streamcell")


@pytest.fixture(autouse=True)
def logging_as_it_was():
    loggers = [logging.getLogger(name) for name in ("", "streamcell", "aiokafka", "aiokafka.conn")]
    levels, handlers = [logger.level for logger in loggers], logging.root.handlers
    logging.root.handlers = []
    yield
    logging.captureWarnings(False)
    logging.root.handlers = handlers
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


def test_a_records_text_stays_on_its_line_and_cannot_drive_the_terminal(capsys):
    configure_logging(Logging(), worker=2)
    log.warning("cannot use %s", "a\nerror   forged\x1b[2J \udc80 °C")
    moment = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "
    expected = r"warning [worker 2] cannot use a\nerror   forged\x1b[2J \udc80 °C" + "\n"
    assert re.fullmatch(moment + re.escape(expected), capsys.readouterr().err)


@pytest.mark.parametrize("form", ["text", "json"])
def test_secrets_are_masked_in_messages_and_tracebacks(capsys, form):
    configure_logging(Logging(format=form), ['hun"ter2'])
    with pytest.raises(SystemExit, match="1"), failures_logged(Logging(format=form)):
        raise ValueError('hun"ter2 at rtsp://admin:p@ss/w#rd@camera.example/1')
    log.error('hun"ter2')
    text = capsys.readouterr().err
    assert "ValueError: *** at rtsp://***@camera.example/1" in text
    assert "ter2" not in text
    assert "w#rd" not in text


def test_json_is_one_object_a_line(capsys):
    configure_logging(Logging(format="json", level="warning"))
    log.info("left out")
    log.warning("two\nlines")
    (line,) = capsys.readouterr().err.splitlines()
    entry = json.loads(line)
    assert entry.pop("time").endswith("+00:00")
    assert entry == {"level": "warning", "logger": "streamcell", "message": "two\nlines"}


@pytest.mark.parametrize(("level", "lines"), [("info", 0), ("debug", 2)])
def test_the_kafka_client_is_heard_only_at_debug_level_and_its_requests_never(capsys, level, lines):
    configure_logging(Logging(level=level))
    logging.getLogger("aiokafka.consumer.fetcher").error("Failed fetch")
    logging.getLogger("aiokafka").debug("Attempting to bootstrap")
    logging.getLogger("aiokafka.conn").debug("Request to broker: SaslAuthenticateRequest(...)")
    assert len(capsys.readouterr().err.splitlines()) == lines
