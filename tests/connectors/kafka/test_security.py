"""A broker of its own, with TLS, SASL and an authorizer. Only its plain listener is free of ACLs."""

import asyncio
import base64
import hashlib
import hmac
import json
import logging
import os
import ssl
import sys
import time
from types import SimpleNamespace
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import pytest
import trustme
from aiohttp import web
from aiokafka.protocol.admin import CreateAclsRequest
from cryptography.hazmat.primitives import serialization

from streamcell.config import load_pipeline
from streamcell.connectors.kafka import backend, login, store
from streamcell.connectors.kafka.admin import NO_EXPIRY, open_admin
from streamcell.connectors.kafka.publish import publish
from streamcell.connectors.kafka.reading import replay_dead_letters
from streamcell.connectors.kafka.resources import describe_resources
from streamcell.connectors.kafka.settings import SASL, TLS, Kafka
from streamcell.connectors.kafka.tokens import MskIam
from streamcell.stream.errors import StreamcellError
from tests.connectors.kafka.helpers import backend_of
from tests.kafka.broker import Cluster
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

PASSWORD = "s3cret-Pw"
JAAS = "org.apache.kafka.common.security.{} required {};"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "stranger.pem")
    locks = {
        "broker": serialization.NoEncryption(),
        "successor": serialization.NoEncryption(),
        "client": serialization.BestAvailableEncryption(PASSWORD.encode()),
    }
    for owner, lock in locks.items():
        issued = authority.issue_cert("127.0.0.1", common_name=owner)
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
        pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)
        (folder / f"{owner}.pem").write_bytes(pem + issued.cert_chain_pems[0].bytes())
    (folder / "password").write_text(f"{PASSWORD}\r\n")
    return folder


@pytest.fixture(scope="module")
def cluster(certificates):
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": certificates / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificates / "ca.pem",
        "ssl.principal.mapping.rules": "RULE:^.*CN=([a-z]+).*$/$1/",
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.sasl.plain.sasl.jaas.config": JAAS.format(
            "plain.PlainLoginModule", f'user_admin="{PASSWORD}"'
        ),
        "listener.name.sasl.scram-sha-256.sasl.jaas.config": JAAS.format("scram.ScramLoginModule", ""),
        "listener.name.sasl.scram-sha-512.sasl.jaas.config": JAAS.format("scram.ScramLoginModule", ""),
        "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
        # Kafka's own validator of unsigned JSON web tokens.
        "listener.name.oauth.oauthbearer.sasl.jaas.config": JAAS.format(
            "oauthbearer.OAuthBearerLoginModule",
            'unsecuredLoginStringClaim_sub="admin" unsecuredValidatorRequiredScope="kafka"',
        ),
        # Brokers drop a connection that has not signed in again by then.
        "connections.max.reauth.ms": 3000,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:admin;User:client",
    }
    users = [("256", "admin"), ("512", "admin"), ("512", "worker")]
    scram = [f"--add-scram=SCRAM-SHA-{bits}=[name={user},password={PASSWORD}]" for bits, user in users]
    listeners = {"TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_SSL", "OAUTH": "SASL_SSL"}
    with Cluster(listeners=listeners, properties=properties, format_options=scram) as started:
        yield started


@pytest.fixture
def connection(cluster, certificates):
    def make(listener, tls=None, sasl=None):
        files = {
            setting: certificates / file for setting, file in ({"ca_file": "ca.pem"} | (tls or {})).items()
        }
        brokers = [f"127.0.0.1:{cluster.ports[0][listener]}"]
        return Kafka(brokers=brokers, tls=files | {"key_password": PASSWORD}, sasl=sasl)

    return make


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


@pytest.fixture
def config(cluster, certificates, name, tmp_path, monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", PASSWORD)

    def write(user, mechanism, more=""):
        (tmp_path / "plant.toml").write_text(f"""
            name = "{name}"
            {more}
            [kafka]
            brokers = ["127.0.0.1:{cluster.ports[0]["SASL"]}"]
            tls = {{ ca_file = "{certificates / "ca.pem"}" }}
            sasl = {{ mechanism = "{mechanism}", username = "{user}", password = "${{KAFKA_PASSWORD}}" }}
            [flows.f]
            source = {{ type = "kafka", topic = "{name}-in" }}
            key = "unit"
            [[flows.f.steps]]
            type = "rbf"
            inputs = ["x"]
            target = "y"
            sink = {{ type = "kafka", topic = "{name}-out" }}
        """)
        return tmp_path / "plant.toml"

    return write


async def allow(brokers, user, table):
    resources = {"topic": 2, "group": 3, "transactional-id": 5}
    patterns = {"literal": 3, "prefixed": 4}
    operations = {"All": 2, "Read": 3, "Write": 4, "Create": 5, "Delete": 6, "DescribeConfigs": 10}
    async with admin_client(brokers) as admin:
        for resource, name, pattern, allowed in table:
            for operation in allowed.split(","):
                acl = (
                    resources[resource],
                    name,
                    patterns[pattern],
                    f"User:{user}",
                    "*",
                    operations[operation],
                    3,
                )
                response = await admin._send_request(CreateAclsRequest(*acl))
                assert response.creation_responses[0][0] == 0


def listed_acls(path):
    table = "\n".join(describe_resources([backend_of(load_pipeline(path))])).split("\n\n")[0]
    return [line.split() for line in table.splitlines()[1:]]


async def test_the_listed_acls_are_enough(cluster, config, name, monkeypatch):
    monkeypatch.setattr(store, "_TRIM_BYTES", 1)
    monkeypatch.setattr(backend, "_FIRST_CONNECTION_SECONDS", 0)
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


@pytest.fixture
def brokers(cluster):
    return cluster.brokers


@pytest.fixture
def quick_logins(monkeypatch, caplog):
    monkeypatch.setattr(login, "POLL_SECONDS", 0.1)
    caplog.set_level(logging.INFO, "streamcell")


@pytest.fixture
async def user(brokers, name):
    """May use whatever starts with its name. Its password is "first-secret"."""
    await set_password(brokers, name, "first-secret")
    await allow(
        brokers, name, [(kind, name, "prefixed", "All") for kind in ("topic", "group", "transactional-id")]
    )
    return name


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


def in_base64(text):
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


@pytest.fixture
async def token_server(certificates):
    server = SimpleNamespace(secret="a b/c+" + PASSWORD, issued=[])

    async def issue(request):
        form = await request.post()
        pair = base64.b64decode(request.headers["Authorization"].removeprefix("Basic ")).decode()
        if dict(parse_qsl(pair.replace(":", "="))) != {"admin": server.secret}:
            return web.json_response({"error": "invalid_client"}, status=401)
        assert form["grant_type"] == "client_credentials"
        claims = {"sub": "admin", "scope": form.get("scope"), "iat": time.time() - 1, "exp": time.time() + 3}
        server.issued.append(f"{in_base64(json.dumps({'alg': 'none'}))}.{in_base64(json.dumps(claims))}.")
        return web.json_response({"access_token": server.issued[-1], "token_type": "Bearer", "expires_in": 3})

    application, tls = web.Application(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    application.router.add_post("/token", issue)
    tls.load_cert_chain(certificates / "broker.pem")
    runner = web.AppRunner(application)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    server.sasl = {
        "mechanism": "OAUTHBEARER",
        "token_url": f"https://127.0.0.1:{runner.addresses[0][1]}/token",
        "token_ca_file": certificates / "ca.pem",
        "client_id": "admin",
        "client_secret": server.secret,
        "scope": "kafka",
        "extensions": {"logicalCluster": "lkc-1"},
    }
    yield server
    await runner.cleanup()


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


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """No credentials but those that a test sets, and no metadata service to fall back on."""
    for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    for variable in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CREDENTIAL_FILE", "BOTO_CONFIG"):
        (tmp_path / variable).touch()
        monkeypatch.setenv(variable, str(tmp_path / variable))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return {"mechanism": "AWS_MSK_IAM", "region": "eu-west-1"}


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
