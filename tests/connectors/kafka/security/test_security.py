import asyncio
import base64
import hashlib
import hmac
import ssl
import sys
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import pytest

from streamcell.config import load_pipeline
from streamcell.connectors.kafka import backend, login, store
from streamcell.connectors.kafka.admin import NO_EXPIRY, open_admin
from streamcell.connectors.kafka.publish import publish
from streamcell.connectors.kafka.replay import replay_dead_letters
from streamcell.connectors.kafka.resources import describe_resources
from streamcell.connectors.kafka.settings import SASL, TLS
from streamcell.connectors.kafka.tokens import MskIam
from streamcell.stream.errors import StreamcellError
from tests.connectors.kafka.helpers import backend_of
from tests.connectors.kafka.security.conftest import PASSWORD, allow
from tests.kafka.clients import (
    admin_client,
    create_topic,
    eventually,
    messages,
    produce,
    records,
    running,
    set_password,
)
from tests.stream.trace import by_x, samples, traces


@pytest.mark.parametrize(
    ("listener", "tls", "mechanism"),
    [
        ("TLS", None, None),
        ("MUTUAL", {"certificate_file": "client.pem"}, None),
        ("SASL", None, "PLAIN"),
        ("SASL", None, "SCRAM-SHA-256"),
        ("SASL", None, "SCRAM-SHA-512"),
    ],
)
async def test_each_way_of_connecting(cluster, certificates, connection, name, listener, tls, mechanism):
    sasl = mechanism and {
        "mechanism": mechanism,
        "username": "admin",
        "password_file": certificates / "password",
    }
    async with publish(connection(listener, tls, sasl), name) as publisher:
        await publisher.send([None], [b"hello"])
    assert [message.value for message in await messages(cluster.brokers, name)] == [b"hello"]


@pytest.mark.parametrize(
    ("listener", "tls", "sasl", "cause"),
    [
        ("TLS", {"ca_file": "stranger.pem"}, None, "certificate is not trusted"),
        ("MUTUAL", None, None, "kafka.tls and kafka.sasl match"),
        ("PLAINTEXT", None, None, "kafka.tls and kafka.sasl match"),
        ("SASL", None, None, "kafka.tls and kafka.sasl match"),
        (
            "SASL",
            None,
            {"username": "admin", "password": "wrong-" + PASSWORD},
            "refused the user name or password",
        ),
        (
            "SASL",
            None,
            {"username": "nobody", "password": PASSWORD, "mechanism": "PLAIN"},
            "refused the user name",
        ),
    ],
)
async def test_a_failed_connection_names_its_cause(connection, name, listener, tls, sasl, cause):
    kafka = connection(listener, tls, sasl)
    with pytest.raises(StreamcellError, match=cause) as raised:
        async with publish(kafka, name):
            pass
    assert PASSWORD not in f"{raised.value} {kafka!r}"


def listed_acls(path):
    table = "\n".join(describe_resources([backend_of(load_pipeline(path))])).split("\n\n")[0]
    return [line.split() for line in table.splitlines()[1:]]


async def test_the_listed_acls_are_enough(cluster, config, name, monkeypatch):
    monkeypatch.setattr(store, "TRIM_BYTES", 1)
    monkeypatch.setattr(backend, "FIRST_CONNECTION_SECONDS", 0)
    path = config("worker", "SCRAM-SHA-512")
    table = listed_acls(path)
    for topic, partitions in {
        "-in": 2,
        "-out": 1,
        ".f.dead": 1,
        ".f.keys": 1,
        ".f.ledger": 1,
        ".f.state": 2,
    }.items():
        await create_topic(cluster.brokers, name + topic, partitions, NO_EXPIRY)
    with pytest.raises(StreamcellError, match=r"does not allow this user.*check --resources"):
        await load_pipeline(path).run()

    await allow(cluster.brokers, "worker", table)
    for count in (20, 40):
        await produce(
            cluster.brokers, f"{name}-in", [{"x": x, "y": x, "unit": x % 7} for x in range(20)], key="unit"
        )
        await produce(cluster.brokers, f"{name}-in", [b"torn"])
        pipeline = load_pipeline(path)
        async with running(pipeline):
            await records(cluster.brokers, f"{name}-out", count, seconds=200)
            await records(cluster.brokers, f"{name}.f.dead", count // 20)
        assert pipeline.flows[0].meter.restarts == 0
    assert await backend_of(load_pipeline(path)).check() == []

    replay = [
        ("topic", f"{name}.f.dead", "literal", "Read"),
        ("group", f"{name}.f.replay", "literal", "Read"),
    ]
    await allow(
        cluster.brokers, "worker", [*replay, ("topic", f"{name}-in", "literal", "Write,DescribeConfigs")]
    )
    assert f"Read on {name}.f.dead and on the group {name}.f.replay" in " ".join(
        describe_resources([backend_of(pipeline)])
    )
    names, inputs = backend_of(pipeline).names, pipeline.flows[0].feeds
    assert await replay_dead_letters(pipeline.kafka, names, inputs, None) == {f"sent to {name}-in": 2}
    assert (await messages(cluster.brokers, f"{name}.f.state"))[0].offset > 0, (
        "the worker must have trimmed it"
    )


async def test_the_password_is_not_in_the_log_at_debug_level(cluster, config, name, tmp_path):
    path = config("admin", "PLAIN", 'logging = { level = "debug" }\nhttp = { port = 0 }')
    await produce(cluster.brokers, f"{name}-in", [{"x": 1, "unit": 1}])
    with (tmp_path / "log").open("w") as log:
        run = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "streamcell", "run", path, stdout=log, stderr=log
        )
    try:
        await eventually(lambda: messages(cluster.brokers, f"{name}-out"), seconds=200)
    finally:
        run.terminate()
        await run.wait()
    logged = (tmp_path / "log").read_text()
    assert "this worker runs" in logged
    assert PASSWORD not in logged


async def test_check_names_each_missing_right_before_any_topic_exists(cluster, config, name):
    path = config("worker", "SCRAM-SHA-512")

    async def grant(rows, complaint):
        """Brokers take a moment to learn of a new ACL."""

        async def has_complaint():
            try:
                await backend_of(load_pipeline(path)).check()
            except StreamcellError as error:
                print(error)
                return complaint and complaint in str(error)
            return not complaint

        await allow(cluster.brokers, "worker", rows)
        await eventually(has_complaint, 10)

    *topics, group, transactions = listed_acls(path)
    await grant([], f"it lacks Write on the transactional ids that start with {name}.f.")
    await grant([transactions], f"join the group {name}.f (it lacks Read on it)")
    await grant(
        [group], f"it lacks Read on the topic {name}-in, DescribeConfigs on the topic {name}-out, Write on"
    )
    undeleting = [[*row[:3], row[3].replace("Delete,", "")] for row in topics]
    await grant(
        undeleting, f"it lacks Delete on the topic {name}.f.state, Delete on the topic {name}.f.keys;"
    )
    await grant(topics, f"create the topic {name}-in (it lacks Create on it)")
    await grant([("topic", name, "prefixed", "Create")], None)
    async with admin_client(cluster.brokers) as admin:
        assert not [topic for topic in await admin.list_topics() if name in topic]


async def pass_on(brokers, name, count):
    await produce(brokers, f"{name}-in", samples(count)[-1:])
    assert by_x(await records(brokers, f"{name}-out", count)) == traces(samples(count))


@pytest.mark.usefixtures("quick_logins")
async def test_a_rotated_password_is_taken_up_whichever_side_changes_first(
    brokers, connection, worker, user, name, tmp_path, caplog
):
    file, pipeline = tmp_path / "password", worker()
    file.write_text("first-secret")
    pipeline.kafka = connection("SASL", sasl={"username": user, "password_file": file})
    meter = pipeline.flows[0].meter
    async with running(pipeline):
        await pass_on(brokers, name, 1)
        file.write_text("second-secret")
        await eventually(lambda: "not in use yet" in caplog.text)
        await pass_on(brokers, name, 2)
        await set_password(brokers, user, "second-secret")
        await eventually(lambda: "credentials are in use" in caplog.text)
        await pass_on(brokers, name, 3)

        await set_password(brokers, user, "third-secret")
        await eventually(lambda: "refused the user name or password" in (meter.fault or ""), 20)
        file.write_text("third-secret")
        await pass_on(brokers, name, 4)
        await eventually(lambda: meter.is_ready, 20)
    assert "-secret" not in caplog.text


@pytest.mark.usefixtures("quick_logins")
async def test_a_refused_password_that_only_a_restart_can_renew_ends_the_run(
    brokers, connection, worker, user, name, monkeypatch
):
    monkeypatch.setattr(login, "REFUSED_SECONDS", 0.5)
    pipeline = worker()
    pipeline.kafka = connection("SASL", sasl={"username": user, "password": "first-secret"})
    run = asyncio.create_task(pipeline.run())
    await pass_on(brokers, name, 1)
    await set_password(brokers, user, "second-secret")
    with pytest.raises(StreamcellError, match=r"refused the user name or password.*given as a file"):
        await run


@pytest.mark.usefixtures("quick_logins")
async def test_a_rotated_certificate_replaces_the_open_connections(
    certificates, connection, name, tmp_path, caplog
):
    """The old one may do anything and its successor nothing, so the broker's answer shows which is in use."""
    file = tmp_path / "client.pem"
    file.write_bytes((certificates / "client.pem").read_bytes())
    async with open_admin(connection("MUTUAL", {"certificate_file": file})) as admin:
        await admin.ensure(name)
        file.write_bytes((certificates / "successor.pem").read_bytes()[:300])
        await eventually(lambda: "not in use yet: kafka.tls cannot be loaded" in caplog.text)
        assert await admin.partition_count(name) == 1
        file.write_bytes((certificates / "successor.pem").read_bytes())
        await eventually(lambda: "credentials are in use" in caplog.text)
        with pytest.raises(StreamcellError, match="does not allow"):
            await admin.partition_count(name)


def test_certificates_are_verified_as_before_python_3_13(monkeypatch):
    strict = ssl.create_default_context()
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    monkeypatch.setattr(ssl, "create_default_context", lambda cafile: strict)
    context = TLS().context()
    assert not context.verify_flags & ssl.VERIFY_X509_STRICT
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)


@pytest.mark.usefixtures("quick_logins")
async def test_a_flow_outlasts_its_tokens_and_its_client_secret(
    brokers, connection, worker, token_server, name, tmp_path, caplog
):
    file, pipeline = tmp_path / "secret", worker()
    file.write_text(token_server.secret)
    sasl = token_server.sasl | {"client_secret": None, "client_secret_file": file}
    pipeline.kafka = connection("OAUTH", sasl=sasl)
    async with running(pipeline):
        await pass_on(brokers, name, 1)
        token_server.secret = "another"
        file.write_text("another")
        await asyncio.sleep(4)
        await pass_on(brokers, name, 2)
    assert pipeline.flows[0].meter.restarts == 0
    assert 3 <= len(token_server.issued) < 20, "all connections share each token"
    assert not any(token in caplog.text for token in token_server.issued)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"client_secret": "wrong"}, r"refused the client \('invalid_client'\); check kafka.sasl.client_id"),
        ({"scope": "other"}, r"refused the token \(.*insufficient_scope"),
        ({"token_ca_file": None}, "is not trusted; check kafka.sasl.token_ca_file"),
        (lambda url: url + "s", "answered with status 404 and no token"),
    ],
)
async def test_a_failed_sign_in_names_its_cause(connection, token_server, change, cause):
    change = {"token_url": change(token_server.sasl["token_url"])} if callable(change) else change
    with pytest.raises(StreamcellError, match=cause) as raised:
        async with open_admin(connection("OAUTH", sasl=token_server.sasl | change)):
            pass
    assert PASSWORD not in str(raised.value)


@pytest.mark.parametrize(
    ("sasl", "mistake"),
    [
        ({"username": "u"}, "give either password or password_file"),
        ({"mechanism": "OAUTHBEARER", "client_id": "c", "client_secret": "s"}, "give token_url"),
        ({"mechanism": "AWS_MSK_IAM", "region": "r", "username": "u"}, "username is not used with"),
        (
            {
                "mechanism": "OAUTHBEARER",
                "client_id": "c",
                "client_secret": "s",
                "token_url": "http://example.com",
            },
            "must start with https://",
        ),
    ],
)
def test_settings_of_another_mechanism_are_refused(sasl, mistake):
    with pytest.raises(StreamcellError, match=mistake):
        SASL(**sasl)


async def test_an_iam_token_is_signed_for_its_region_and_reaches_the_broker(aws, connection, monkeypatch):
    with pytest.raises(StreamcellError, match=r"no AWS credentials can sign in \(none were found\)"):
        async with open_admin(connection("OAUTH", sasl=aws)):
            pass
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", PASSWORD)
    url = urlsplit(base64.urlsafe_b64decode(await MskIam(SASL(**aws)).token() + "==").decode())
    query = dict(parse_qsl(url.query))
    signature, _ = query.pop("X-Amz-Signature"), query.pop("User-Agent")
    assert query["Action"] == "kafka-cluster:Connect"
    scope = [query["X-Amz-Date"][:8], "eu-west-1", "kafka-cluster", "aws4_request"]
    request = [
        "GET",
        "/",
        urlencode(sorted(query.items()), quote_via=quote),
        f"host:{url.netloc}",
        "",
        "host",
    ]
    digest = hashlib.sha256("\n".join([*request, hashlib.sha256().hexdigest()]).encode()).hexdigest()
    key = f"AWS4{PASSWORD}".encode()
    for part in [*scope, "\n".join(["AWS4-HMAC-SHA256", query["X-Amz-Date"], "/".join(scope), digest])]:
        key = hmac.digest(key, part.encode(), "sha256")
    assert key.hex() == signature
    # Only MSK can verify it.
    with pytest.raises(StreamcellError, match="it refused the IAM token"):
        async with open_admin(connection("OAUTH", sasl=aws)):
            pass
