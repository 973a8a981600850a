"""Apache Kafka itself on loopback, for the tests, the benchmarks and `make kafka`."""

import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import platformdirs

POM = Path(__file__).with_name("pom.xml")
CLUSTER_ID = "c3RyZWFtY2VsbC1sb2NhbA"
# Tests want a quick start. Benchmarks want the optimising compiler, as a real broker has.
QUICK_START = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")


def classpath(pom=POM):
    for program in ("java", "mvn"):
        if not shutil.which(program):
            raise RuntimeError(
                f"`{program}` is missing: Apache Kafka needs Java 17 and Maven "
                "(Debian: apt-get install default-jdk-headless maven)"
            )
    version = os.environ.get("KAFKA_VERSION", "")
    listing = platformdirs.user_cache_path("streamcell", ensure_exists=True) / (
        f"kafka-{hashlib.sha256(pom.read_bytes() + version.encode()).hexdigest()[:12]}.classpath"
    )
    if not (listing.exists() and all(Path(jar).exists() for jar in listing.read_text().split(":"))):
        command = ["mvn", "-q", "-B", "-f", pom, "dependency:build-classpath", f"-Dmdep.outputFile={listing}"]
        command += [f"-Dkafka.version={version}"] * bool(version)
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"Maven could not resolve {pom}:\n{result.stdout[-2000:]}")
    return listing.read_text()


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


class Cluster:
    """`size` brokers, each also a controller. `listeners` maps more listeners' names to their protocols."""

    def __init__(
        self, size=1, port=None, listeners=None, properties=None, format_options=(), java=QUICK_START
    ):
        self._java = [
            "java",
            "-Xmx768m",
            *java,
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-cp",
            classpath(),
        ]
        self._folder = tempfile.TemporaryDirectory(prefix="streamcell-kafka-")
        self._format_options = format_options
        self.folder = Path(self._folder.name)
        self.processes = {}
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        ports = iter(free_ports(size * len(protocols)))
        self.ports = [{name: next(ports) for name in protocols} for _ in range(size)]
        self.ports[0]["PLAINTEXT"] = port or self.ports[0]["PLAINTEXT"]
        for node, own in enumerate(self.ports):
            settings = {
                "process.roles": "broker,controller",
                "node.id": node,
                "controller.quorum.voters": ",".join(
                    f"{number}@127.0.0.1:{ports['CONTROLLER']}" for number, ports in enumerate(self.ports)
                ),
                "listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in own.items()),
                "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
                "controller.listener.names": "CONTROLLER",
                "inter.broker.listener.name": "PLAINTEXT",
                "log.dirs": self.folder / f"data{node}",
                "default.replication.factor": size,
                "min.insync.replicas": size // 2 + 1,
                "offsets.topic.replication.factor": size,
                "offsets.topic.num.partitions": 2,
                "transaction.state.log.replication.factor": size,
                "transaction.state.log.min.isr": size // 2 + 1,
                "transaction.state.log.num.partitions": 2,
                "group.initial.rebalance.delay.ms": 0,
                "group.min.session.timeout.ms": 500,
                "broker.heartbeat.interval.ms": 500,
                "broker.session.timeout.ms": 4000,
                **(properties or {}),
            }
            self._settings(node).write_text("".join(f"{key}={value}\n" for key, value in settings.items()))

    @property
    def brokers(self):
        return [f"127.0.0.1:{ports['PLAINTEXT']}" for ports in self.ports]

    def __enter__(self):
        try:
            for node in range(len(self.ports)):
                options = ["format", "-t", CLUSTER_ID, "-c", self._settings(node), *self._format_options]
                result = subprocess.run(
                    [*self._java, "kafka.tools.StorageTool", *options], capture_output=True, text=True
                )
                if result.returncode:
                    raise RuntimeError(f"Kafka could not format its storage:\n{result.stdout}{result.stderr}")
            self.start(*range(len(self.ports)))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for node in list(self.processes):
            self.stop(node, signal.SIGKILL)
        self._folder.cleanup()

    def start(self, *nodes):
        for node in nodes:
            with self._log(node).open("w") as log:
                started = "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info"
                command = [*self._java, started, "kafka.Kafka", self._settings(node)]
                self.processes[node] = subprocess.Popen(
                    command, stdout=log, stderr=log, stdin=subprocess.DEVNULL
                )
        deadline = time.monotonic() + 180
        for node in nodes:
            while "Kafka Server started" not in (log := self._log(node).read_text()):
                if self.processes[node].poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Kafka did not start:\n{log[-3000:]}")
                time.sleep(0.1)

    def stop(self, node, how=signal.SIGTERM):
        process = self.processes.pop(node)
        process.send_signal(how)
        process.wait()

    def _settings(self, node):
        return self.folder / f"server{node}.properties"

    def _log(self, node):
        return self.folder / f"server{node}.log"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Cluster(port=int(sys.argv[1]), java=()) as cluster:
            print(
                f"Apache Kafka is on {cluster.brokers[0]}. Ctrl-C stops it and deletes its topics.",
                flush=True,
            )
            cluster.processes[0].wait()
    except KeyboardInterrupt:
        pass
    except RuntimeError as error:
        sys.exit(str(error))
