"""A source and a sink for an MQTT 5 broker, at least once. They need `pip install aiomqtt`.

MQTT cannot replay, so a message is acknowledged only once its results and its effect on the state are committed. Until
then the broker keeps it in the client's session, and after a crash it sends it again. If the connection is lost the
flow stops, and goes on when it is started again.
"""

import asyncio
from collections import deque
from contextlib import asynccontextmanager, contextmanager

import aiomqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from streamcell import (
    Chunk,
    CodecSetting,
    Sink,
    Source,
    SourcePartition,
    StreamcellError,
    Writer,
    codec_of,
    encode_batch,
    settings,
)

LARGEST_CHUNK = 1000


@settings
class Broker:
    host: str = "127.0.0.1"
    port: int = 1883
    username: str | None = None
    password: str | None = None
    topic: str
    format: CodecSetting = "json"

    def client(self, **options) -> aiomqtt.Client:
        login = {"username": self.username, "password": self.password}
        client = aiomqtt.Client(self.host, self.port, protocol=aiomqtt.ProtocolVersion.V5, **login, **options)
        client.pending_calls_threshold = 2**16
        return client

    @contextmanager
    def explaining_errors(self):
        try:
            yield
        except aiomqtt.MqttError as error:
            raise StreamcellError(f"MQTT at {self.host}:{self.port}: {error}") from None


@settings
class MQTTSource(Broker, Source):
    client_id: str
    """Names the session. No other client may use it, so stop the flow before `streamcell check`."""

    acknowledges = True
    can_replay = is_finite = False

    @property
    def identity(self):
        return f"MQTT topic {self.topic}"

    def attach(self, flow, feed):
        self.codec = codec_of(self.format)

    @asynccontextmanager
    async def open(self, task, feed, positions):
        session = Properties(PacketTypes.CONNECT)
        session.SessionExpiryInterval = 2**32 - 1  # never
        session.ReceiveMaximum = 2**16 - 1  # all that come between two commits
        client = self.client(identifier=self.client_id, clean_start=False, properties=session)
        # aiomqtt 2 has no option for this, but the paho client within it does.
        client._client.manual_ack_set(True)
        with self.explaining_errors():
            async with client:
                await client.subscribe(self.topic, qos=1)
                yield [Subscription(self, client, positions.get(self.topic, 0))]


class Subscription(SourcePartition):
    def __init__(self, source: MQTTSource, client: aiomqtt.Client, start: int) -> None:
        self.name, self.start = source.topic, start
        self.client = client
        self.unacknowledged = deque()
        self.end = start

    async def read(self):
        waiting = self.client.messages
        messages = [await anext(waiting)]
        while len(waiting) and len(messages) < LARGEST_CHUNK:
            messages.append(await anext(waiting))
        self.unacknowledged += messages
        first, self.end = self.end, self.end + len(messages)
        return Chunk(self.name, range(first, self.end), [message.payload for message in messages], self.end)

    async def acknowledge(self, position):
        while len(self.unacknowledged) > self.end - position:
            message = self.unacknowledged.popleft()
            self.client._client.ack(message.mid, message.qos)


@settings
class MQTTSink(Broker, Sink):
    fields: list[str] | None = None

    is_parallel = True

    @asynccontextmanager
    async def open(self, task, position):
        with self.explaining_errors():
            async with self.client() as client, codec_of(self.format).open(self) as codec:
                yield Publisher(self, client, codec)


class Publisher(Writer):
    def __init__(self, sink: MQTTSink, client: aiomqtt.Client, codec) -> None:
        self.sink, self.client, self.codec = sink, client, codec

    async def write(self, batch):
        """It waits for the broker's acknowledgements, so there is nothing left for `flush` to do."""
        values, _, refused = await encode_batch(self.codec, batch, self.sink.fields)
        sending = [
            self.client.publish(self.sink.topic, value, qos=1)
            for row, value in enumerate(values)
            if row not in refused
        ]
        with self.sink.explaining_errors():
            await asyncio.gather(*sending)
        return refused
