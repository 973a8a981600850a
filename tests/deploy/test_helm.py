import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from streamcell.config import load_pipeline
from streamcell.process import DEADLINE_SECONDS
from tests.kafka.clients import create_topic, produce, records
from tests.streamcell.running import Command
from tests.tools import need

CHART = Path(__file__).parents[2] / "deploy/helm/streamcell"
CONFIG = """\
# Neither YAML nor Helm may read this: {{ .Release.Name }} °C
name = "plant"
kafka.brokers = ["kafka:9092"]

[flows.main]
source = { type = "kafka", topic = "samples" }

[[flows.main.steps]]
type = "rbf"
inputs = ["a"]
target = "y"
sink = { type = "kafka", topic = "predictions" }"""
LEAST = {"image": {"repository": "registry.example/streamcell"}, "config": CONFIG}
EVERYTHING = {
    "image": {"repository": "registry.example/streamcell", "tag": "1.10", "pullSecrets": ["registry"]},
    "config": "\ufeff" + CONFIG.replace("\n", "\r\n"),
    "files": {"my_steps.py": '# {{ .Values }} °C\nA = "<b>"\n'},
    "workers": 3,
    "http": {"port": 8080, "stuckSeconds": 90, "tokenSecret": "page"},
    "secrets": {"environment": ["cameras"], "files": ["kafka.tls"]},
    "environment": {"TZ": "no"},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "extraVolumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "extraVolumeMounts": [{"name": "models", "mountPath": "/models"}],
    "podAnnotations": {"team": "controls"},
    "podSecurityContext": {"fsGroup": 2000},
    "serviceAccountName": "msk-client",
    "resources": {"limits": {"cpu": "3"}},
    "nodeSelector": {"disk": "ssd"},
    "tolerations": [{"key": "plant", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
}


@pytest.fixture
def helm(tmp_path):
    def run(values, *command):
        (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
        arguments = [
            need("helm"),
            *command,
            CHART,
            "--values",
            tmp_path / "values.yaml",
            "--kube-version",
            "1.33.0",
        ]
        return subprocess.run(arguments, capture_output=True, text=True)

    return run


def rendered(helm, values):
    result = helm(values, "template", "plant")
    assert result.returncode == 0, result.stderr
    return {resource["kind"]: resource for resource in yaml.safe_load_all(result.stdout)}


@pytest.mark.parametrize(("values", "kubernetes"), [(LEAST, "1.27"), (EVERYTHING, "1.35")])
def test_the_chart_lints_and_fits_the_kubernetes_schemas(helm, values, kubernetes):
    result = helm(values, "lint", "--strict")
    assert result.returncode == 0, result.stdout
    resources = rendered(helm, values)
    # It is the Prometheus Operator's own kind, which these schemas lack.
    assert (resources.pop("ServiceMonitor", None) is not None) == (values is EVERYTHING)
    assert resources.keys() == {"ConfigMap", "Deployment", "PodDisruptionBudget", "Service"}
    for resource in resources.values():
        kubernetes_validate.validate(resource, kubernetes, strict=True)


def test_the_parts_fit_each_other_and_the_program(helm, tmp_path, monkeypatch):
    resources = rendered(helm, EVERYTHING)
    pod, service = resources["Deployment"]["spec"]["template"], resources["Service"]
    (container,) = pod["spec"]["containers"]
    monitor = resources["ServiceMonitor"]["spec"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert resources["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == service["spec"]["selector"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "streamcell"
    assert {mount["name"] for mount in container["volumeMounts"]} == {
        v["name"] for v in pod["spec"]["volumes"]
    }
    assert container["args"] == ["run", "/etc/streamcell/pipeline.toml", "--workers", "3"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert pod["spec"]["terminationGracePeriodSeconds"] > DEADLINE_SECONDS

    text = resources["ConfigMap"]["data"]["pipeline.toml"]
    assert text.startswith(CONFIG)
    assert resources["ConfigMap"]["data"].items() > EVERYTHING["files"].items()
    (tmp_path / "pipeline.toml").write_text(text)
    for variable in container["env"]:
        if variable["name"] != "STREAMCELL_CPUS":
            monkeypatch.setenv(variable["name"], variable.get("value", "from-the-secret-0123"))
    http = load_pipeline(tmp_path / "pipeline.toml").http
    assert (http.port, http.stuck_seconds) == (container["ports"][0]["containerPort"], 90)
    assert http.host == "::"
    assert http.token.get_secret_value() == "from-the-secret-0123"


OWN_CLASSES = """
from streamcell import Codec, Operator

class Count(Operator):
    def __init__(self, by):
        self.by = by

    async def process(self, batch, state):
        for key, record in zip(batch.keys, batch.records):
            record["n"] = state[key]["n"] = state[key].get("n", 0) + self.by
        return batch

class Text(Codec):
    async def decode(self, values, headers):
        return [{"unit": value.decode()} for value in values]
"""


def mount(config_map, folder, version):
    """As the kubelet does it: each file is a link into a folder that is named anew in each pod."""
    (folder / version).mkdir(parents=True)
    (folder / "..data").unlink(missing_ok=True)
    (folder / "..data").symlink_to(version)
    for name, text in config_map["data"].items():
        # A test listens on loopback only.
        (folder / version / name).write_text(text.replace('host = "::"\nport = 9464', "port = 0"))
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")


async def test_a_pod_runs_a_users_own_classes_and_the_next_goes_on(helm, brokers, name, tmp_path):
    config = f"""
        name = "{name}"
        kafka.brokers = {brokers}
        [flows.main]
        source = {{ type = "kafka", topic = "{name}-in", format = "mine:Text" }}
        key = "unit"
        steps = [{{ type = "mine:Count", by = 2, sink = {{ type = "kafka", topic = "{name}-out" }} }}]
    """
    resources = rendered(helm, LEAST | {"config": config, "files": {"mine.py": OWN_CLASSES}, "workers": 2})
    (container,) = resources["Deployment"]["spec"]["template"]["spec"]["containers"]
    arguments = [each.replace("/etc/streamcell", str(tmp_path / "etc")) for each in container["args"]]
    await create_topic(brokers, f"{name}-in", 2)
    for number in (1, 2):
        mount(resources["ConfigMap"], tmp_path / "etc", f"..pod{number}")
        await produce(brokers, f"{name}-in", [b"a", b"b"], partition=lambda value: value[0] % 2)
        with Command(
            *arguments, cwd="/", env={"STREAMCELL_CPUS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        ) as pod:
            await pod.ready()
            found = await records(brokers, f"{name}-out", 2 * number)
            assert await pod.stopped() == 0
    assert sorted((record["unit"], record["n"]) for record in found) == [
        ("a", 2),
        ("a", 4),
        ("b", 2),
        ("b", 4),
    ]


def test_a_changed_configuration_replaces_the_pods_and_leaves_the_old_ones_theirs(helm):
    names = set()
    for change in ({}, {"config": CONFIG.replace("samples", "others")}, {"files": {"my_steps.py": "A = 1"}}):
        resources = rendered(helm, LEAST | change)
        metadata = resources["ConfigMap"]["metadata"]
        assert {"name": metadata["name"]} in [
            volume.get("configMap")
            for volume in resources["Deployment"]["spec"]["template"]["spec"]["volumes"]
        ]
        assert metadata["annotations"] == {"helm.sh/resource-policy": "keep"}
        names.add(metadata["name"])
    assert len(names) == 3


@pytest.mark.parametrize(("values", "cpus"), [(LEAST, "requests.cpu"), (EVERYTHING, "limits.cpu")])
def test_the_pod_runs_as_any_user_and_sizes_its_pools_by_its_own_share(helm, values, cpus):
    pod = rendered(helm, values)["Deployment"]["spec"]["template"]["spec"]
    assert pod["securityContext"]["runAsNonRoot"]
    assert "runAsUser" not in pod["securityContext"]
    share = {"name": "STREAMCELL_CPUS", "valueFrom": {"resourceFieldRef": {"resource": cpus}}}
    assert share in pod["containers"][0]["env"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"config": ""}, "--set-file config=pipeline.toml"),
        ({"image": {}}, "image.repository is required"),
        ({"config": CONFIG + "\n[http]\nport = 1"}, "use the chart's http values"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"workers": 0}, "workers"),
    ],
)
def test_wrong_values_are_refused(helm, change, cause):
    result = helm(LEAST | change, "template", "plant")
    assert result.returncode == 1
    assert cause in result.stderr
