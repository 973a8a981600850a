"""A broker of its own, with TLS, SASL and an authorizer. Only its plain listener is free of ACLs."""

import asyncio
import sys

import pytest
import trustme
from aiokafka.protocol.admin import CreateAclsRequest
from cryptography.hazmat.primitives import serialization

from streamcell.config import load_pipeline
from streamcell.connectors.kafka import backend, store
from streamcell.connectors.kafka.admin import NO_EXPIRY
from streamcell.connectors.kafka.publish import publish
from streamcell.connectors.kafka.settings import Kafka
from streamcell.resources import describe_resources
from streamcell.stream.errors import StreamcellError
from tests.kafka.broker import Cluster
from tests.kafka.clients import admin_client, create_topic, eventually, messages, produce, records, running

PASSWORD = "s3cret-Pw"
JAAS = "org.apache.kafka.common.security.{} required {};"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "stranger.pem")
    locks = {
        "broker": serialization.NoEncryption(),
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
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:admin;User:client",
    }
    users = [("256", "admin"), ("512", "admin"), ("512", "worker")]
    scram = [f"--add-scram=SCRAM-SHA-{bits}=[name={user},password={PASSWORD}]" for bits, user in users]
    listeners = {"TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_SSL"}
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
    operations = {"Read": 3, "Write": 4, "Delete": 6, "DescribeConfigs": 10}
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


async def test_the_listed_acls_are_enough(cluster, config, name, monkeypatch):
    monkeypatch.setattr(store, "_TRIM_BYTES", 1)
    monkeypatch.setattr(backend, "_FIRST_CONNECTION_SECONDS", 0)
    path = config("worker", "SCRAM-SHA-512")
    table = [
        line.split()
        for line in "\n".join(describe_resources(load_pipeline(path))).split("\n\n")[0].splitlines()
    ]
    for topic, partitions in {"-in": 2, "-out": 1, ".f.dead": 1, ".f.keys": 1, ".f.state": 2}.items():
        await create_topic(cluster.brokers, name + topic, partitions, NO_EXPIRY)
    with pytest.raises(StreamcellError, match=r"does not allow this user.*check --resources"):
        await load_pipeline(path).run()

    await allow(cluster.brokers, "worker", table[1:])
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
