"""A broker of its own, with TLS, SASL and an authorizer. Only its plain listener is free of ACLs."""

import base64
import json
import logging
import os
import ssl
import time
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest
import trustme
from aiohttp import web
from aiokafka.protocol.admin import CreateAclsRequest
from cryptography.hazmat.primitives import serialization

from streamcell.connectors.kafka import login
from streamcell.connectors.kafka.settings import Kafka
from tests.kafka.broker import Cluster
from tests.kafka.clients import (
    admin_client,
    set_password,
)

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
