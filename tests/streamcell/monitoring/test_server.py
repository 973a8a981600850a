import asyncio
import threading
import urllib.error
import urllib.request
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp.test_utils import TestServer as LoopbackServer

from streamcell.connectors.memory import MemorySink
from streamcell.monitoring.report import Report
from streamcell.monitoring.server import application
from streamcell.monitoring.settings import Http
from streamcell.stream.contracts import Operator
from streamcell.stream.errors import InputError
from streamcell.stream.threads import off_loop
from tests.streamcell.monitoring.flows import flow_of, watched
from tests.streamcell.running import Endpoint, Metrics

TOKEN = "0123456789abcdef-é"
PRIVATE = ("/", "/page.js", "/uplot/uPlot.iife.min.js", "/page.css", "/view")
PUBLIC = ("/metrics", "/healthz", "/readyz")


class Passing(Operator):
    async def process(self, batch, state):
        return batch


class Wedging(Operator):
    def __init__(self, on_loop):
        self._on_loop = on_loop
        self.release = threading.Event()

    async def process(self, batch, state):
        if self._on_loop:
            self.release.wait(30)
        else:
            await off_loop(self.release.wait, 30)
        return batch


def fetch(address):
    try:
        with urllib.request.urlopen(address, timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


@pytest.mark.parametrize("on_loop", [False, True])
async def test_a_wedged_step_fails_liveness_and_shows_in_the_metrics(on_loop):
    step = Wedging(on_loop)
    flow = flow_of(step)
    async with watched(flow, stuck_seconds=0.3) as endpoint:

        def probe():
            for _ in range(200):
                if "held one batch" in (health := fetch(f"{endpoint.address}/healthz"))[1]:
                    break
                step.release.wait(0.05)
            metrics = Metrics(fetch(f"{endpoint.address}/metrics")[1])
            step.release.set()
            return health, metrics

        flow.source.put([{"a": 1}])
        (status, text), metrics = await asyncio.to_thread(probe)
        assert status == 503
        assert text.startswith("a step of flow main has held one batch")
        assert (metrics("stuck"), metrics("broker_connected")) == (1, 1)
        assert metrics("step_running_seconds") > 0.3
        await endpoint.answers("/healthz", 200)


async def test_a_loop_blocked_outside_any_step_fails_liveness():
    async with watched(flow_of(Passing()), stuck_seconds=0.2) as endpoint:
        # These calls block the loop that the engine shares with the test.
        for _ in range(200):
            status, text = fetch(f"{endpoint.address}/healthz")
            if status == 503:
                break
            threading.Event().wait(0.05)
        assert text.startswith("the event loop has been blocked")


async def test_an_idle_flow_and_one_that_waits_for_its_sink_are_alive():
    has_room = asyncio.Event()

    class FullSink(MemorySink):
        async def flush(self):
            if self.records:
                await has_room.wait()

    idle, waiting = flow_of(Passing(), name="idle"), flow_of(Passing(), name="waiting")
    waiting.steps[0].sink = FullSink()
    async with watched(idle, waiting, stuck_seconds=1) as endpoint:
        await waiting.source.pour([{"a": 1}])
        await endpoint.reaches("commit_age_seconds", 2.2, flow="waiting")
        assert await endpoint.get("/healthz") == (200, "ok\n")
        has_room.set()


@asynccontextmanager
async def served(http, is_local):
    """The application as it would be on any address, though it is on loopback."""

    class Subject:
        async def report(self):
            return Report()

        async def view(self, keys):
            return {}

    async with LoopbackServer(application(http, is_local, "plant", Subject()), host="127.0.0.1") as server:
        yield Endpoint(f"http://127.0.0.1:{server.port}")


async def statuses(endpoint, paths, **headers):
    return {(await endpoint.get(path, headers=headers))[0] for path in paths}


async def test_off_loopback_without_a_token_there_are_metrics_and_probes_and_no_page():
    async with served(Http(), is_local=False) as endpoint:
        assert await statuses(endpoint, PUBLIC) == {200}
        assert await statuses(endpoint, PRIVATE, Authorization="Bearer ") == {403}
        assert "set a token in [http]" in (await endpoint.get("/"))[1]


@pytest.mark.parametrize("is_local", [False, True])
async def test_a_token_guards_the_page_and_nothing_else(is_local):
    async with served(Http(token=TOKEN + "\n"), is_local) as endpoint:
        assert await statuses(endpoint, PUBLIC) == {200}
        assert await statuses(endpoint, PRIVATE) == {401}
        for wrong in (f"Bearer {TOKEN[:-1]}", "Basic !!!", aiohttp.encode_basic_auth(TOKEN, "")):
            assert await statuses(endpoint, PRIVATE, Authorization=wrong) == {401}
        for right in (f"Bearer {TOKEN}", aiohttp.encode_basic_auth("anyone", TOKEN)):
            assert await statuses(endpoint, PRIVATE, Authorization=right) == {200}


async def test_on_loopback_the_page_answers_only_to_loopback_names():
    async with served(Http(), is_local=True) as endpoint:
        for host in ("localhost:9464", "127.0.0.1", "[::1]:9464"):
            assert await statuses(endpoint, PRIVATE, Host=host) == {200}
        for host in ("plant.example:9464", "127.0.0.1.example", "localhost:port"):
            assert await statuses(endpoint, PRIVATE, Host=host) == {403}
            assert await statuses(endpoint, PUBLIC, Host=host) == {200}


@pytest.mark.parametrize("token", ["", "hunter2", " " * 20])
def test_a_weak_token_is_refused_without_being_shown(token):
    with pytest.raises(InputError, match="at least 16 characters") as refusal:
        Http(token=token)
    assert "hunter2" not in str(refusal.value)
