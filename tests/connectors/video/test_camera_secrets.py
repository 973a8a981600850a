"""Passwords in addresses, and certificates."""

import re
import shutil
import ssl
import subprocess

import av.logging
import pytest

from streamcell.connectors.video.address import parse_address
from streamcell.connectors.video.source import VideoSource
from streamcell.stream.errors import InputError
from tests.connectors.video.camera_flows import JPEG, SECRETS, camera_flow, http_url, until_records, watching
from tests.connectors.video.cameras import TOKEN, Relay, free_port, mjpeg, serving
from tests.connectors.video.clips import results
from tests.kafka.clients import eventually
from tests.tools import need


async def test_no_failure_shows_a_secret_even_with_ffmpeg_logging_everything(rtsp, caplog, capfd):
    async def nonsense(reader, writer):
        page = await reader.readuntil(b"\r\n\r\n") * 9
        writer.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(page), page))
        writer.close()
        await writer.wait_closed()

    def warning_about(flow):
        return next((line for line in caplog.messages if re.match(f"camera {flow.name} .*again", line)), None)

    caplog.set_level(1)
    caplog.set_level(1, "libav")
    av.logging.set_level(av.logging.TRACE)
    try:
        async with (
            serving(Relay(None, "silent")) as silent,
            serving(mjpeg([JPEG] * 30)) as web,
            serving(nonsense) as echo,
        ):
            cases = {
                rtsp.url("gate", "wrong@zz9"): "refused the login",
                http_url(web, "wrong@zz9"): "refused the login",
                rtsp.url(TOKEN): "no stream at that path",
                rtsp.url("gate", port=free_port()): "Connection refused",
                rtsp.url("gate", port=silent): "did not answer",
                http_url(echo): "not a video stream",
                http_url(web): "the stream ended",
            }
            flows = [
                camera_flow(url, f"c{number}", open_timeout=1 if "answer" in cause else 20)
                for number, (url, cause) in enumerate(cases.items())
            ]
            async with watching(good := camera_flow(rtsp.url("gate")), *flows):
                await eventually(lambda: all(map(warning_about, flows)), 20)
                await until_records(good, 1)
    finally:
        av.logging.set_level(None)
    for flow, cause in zip(flows, cases.values(), strict=True):
        assert cause in warning_about(flow)
    shown = [(flow, flow.source.meter, flow.identity(1), results(flow)) for flow in (good, *flows)]
    text = caplog.text + repr(shown) + "".join(capfd.readouterr())
    assert f"camera c0 (rtsp://127.0.0.1:{rtsp.port}): it refused the login" in text
    assert [secret for secret in SECRETS if secret in text] == []


@pytest.fixture
def certificate(tmp_path):
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    key = [
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:prime256v1",
        "-nodes",
        "-keyout",
        tmp_path / "key.pem",
    ]
    subprocess.run(
        [need("openssl"), "req", "-x509", *key, *subject, "-out", tmp_path / "cert.pem"], check=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    return context, tmp_path / "cert.pem"


@pytest.mark.parametrize("scheme", ["https", "rtsps"])
async def test_a_certificate_must_be_trusted_before_anything_is_sent(certificate, scheme, monkeypatch):
    context, authority = certificate
    requests = []

    async def listen(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))

    async with serving(listen, context) as port:
        url = http_url(port, scheme=scheme).replace("127.0.0.1", "localhost")
        async with watching(flow := camera_flow(url)):
            await eventually(lambda: flow.source.meter.problem, 20)
            assert "certificate" in flow.source.meter.problem
        assert not requests
        for settings in ({"ca_file": authority}, {"verify_tls": False}):
            async with watching(camera_flow(url, **settings)):
                await eventually(lambda: requests, 20)
            requests.clear()
        shutil.copy(authority, authority.with_name("0123abcd.0"))
        monkeypatch.setenv("SSL_CERT_DIR", str(authority.parent))
        async with watching(camera_flow(url)):
            await eventually(lambda: requests, 20)


@pytest.mark.parametrize(
    ("text", "login", "opened"),
    [
        ("rtsp://cam/live", (), "rtsp://cam/live"),
        (
            " RTSP://a:p@ss/w#rd%zz:9@10.0.0.2:554/x?t=1\n",
            (),
            "rtsp://a:p%40ss%2Fw%23rd%25zz%3A9@10.0.0.2:554/x?t=1",
        ),
        ("rtsp://a:p%40ss@cam/x", (), "rtsp://a:p%40ss@cam/x"),
        ("rtsp://a:p@ss@cam", (), "rtsp://a:p%40ss@cam"),
        ("rtsp://a:100%@[::1]:554/x", (), "rtsp://a:100%25@[::1]:554/x"),
        ("rtsp://a:p/w?@cam/x", (), "rtsp://a:p%2Fw%3F@cam/x"),
        ("rtsp://me@work.example:pw@cam/x", (), "rtsp://me%40work.example:pw@cam/x"),
        ("http://cam/x?mail=a@b.example", ("a", "p%40 ü"), "http://a:p%2540%20%C3%BC@cam/x?mail=a@b.example"),
    ],
)
def test_a_password_may_be_encoded_or_written_as_it_is(text, login, opened):
    address = parse_address(text, *login)
    assert address.secret == opened
    assert address.shown.partition("://")[2] in ("cam", "10.0.0.2:554", "[::1]:554")


@pytest.mark.parametrize(
    "text",
    [
        "rtsp://admin:123/zz9@cam.example/x",
        "rtsp://admin:pw@cam/live@zz9",
        "http://cam/x?token=a@zz9.example/b",
        "rtsp://admin:zz9",
        "rtsp:/admin:zz9@cam/x",
        "admin:zz9@cam/x",
        "ftp://admin:zz9@cam/x",
    ],
)
def test_an_unclear_address_is_refused_without_being_shown(text):
    with pytest.raises(InputError) as refusal:
        VideoSource(url=text)
    assert "zz9" not in str(refusal.value)
