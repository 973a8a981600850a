import copy
import json
import random
import re
import tomllib
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamcell as sc
from streamcell.config import load_pipeline
from streamcell.stream.errors import InputError

FULL = """
name = "plant"
state_dir = "state"
model_megabytes = 100
kafka = { brokers = ["127.0.0.1:9092"], delivery = "at-least-once" }
http = { port = 9464 }

[flows.column]
source = { type = "kafka", topic = "telegraf", format = "json" }
key = "unit"
time = { field = "timestamp", unit = "s" }
one_task = true
missing = [-200, -9999.5]
quality = { field = "{}_q", good = ["Good", 192] }
labels = { type = "file", path = "lab.csv", time = { field = "taken", zone = "Europe/Berlin" }, arrived = "told" }
queries = { type = "kafka", topic = "asked", sink = { type = "kafka", topic = "answers" } }

[[flows.column.steps]]
type = "assemble"
tags = { a = "ns=2;s=A", b = "B", lab = "LAB" }
tag = "id"
every = "10s"
max_age = { a = "1m", "*" = "30s" }
once = ["lab"]

[[flows.column.steps]]
type = "fuzzy"
inputs = ["a", "b"]
target = "lab"
lags = { a = [1, 2] }
label_range = { lab = [0, 10] }
new_if = "fresh"

[[flows.column.steps]]
type = "rbf"
inputs = ["a", "virtual"]
target = ["y", "z"]
averages = [10]
tolerance = "30s"
dead_time = "1h30m"
max_waiting = 500
label_range = [-1, 1.5]
learn = true
sink = { type = "file", path = "out.jsonl", fields = ["_id", "prediction_y"] }
"""
SMALL = """
name = "plant"
[flows.f]
source = { type = "file", path = "in.csv" }
%s
[[flows.f.steps]]
type = "rbf"
inputs = ["a"]
target = "y"
sink = { type = "file", path = "out.csv" }
%s
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "p.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_pipeline(tmp_path / "p.toml")

    return load


def test_every_setting_reaches_its_place(load, tmp_path):
    (flow,) = load(FULL).flows
    _, fuzzy, rbf = (step.operator for step in flow.steps)
    assert flow.missing == [-200, -9999.5]
    assert flow.quality.flag_of("a") == "a_q"
    assert (flow.labels.key, flow.labels.source.path) == ("unit", tmp_path / "lab.csv")
    assert (flow.labels.merge_time.field, flow.labels.merge_time.zone) == ("told", "Europe/Berlin")
    assert flow.queries.sink.topic == "answers"
    assert fuzzy.features == ["a", "b", "a[t-1]", "a[t-2]"]
    assert rbf.dead_time == timedelta(minutes=90)
    assert flow.fields_read(flow.feeds[0])[0] == ["id", "value", "fresh"]


@pytest.mark.parametrize("saved", [lambda text: text.replace("\n", "\r\n"), lambda text: "\ufeff" + text])
def test_a_file_from_windows_loads(load, saved):
    assert load(saved(SMALL % ("", ""))).name == "plant"


def test_the_environment_is_read(load, monkeypatch):
    monkeypatch.setenv("FIELD", "unit")
    assert load(SMALL % ('key = "${FIELD}$${FIELD}"', "")).flows[0].key == "unit${FIELD}"


LAB = 'labels = { type = "file", path = "lab.csv"'


@pytest.mark.parametrize(
    ("flow", "step", "message"),
    [
        ("", "lag = [1]", "flows.f.steps[0].lag is not a setting; did you mean lags?"),
        ("", "lags = [1, 0]", "flows.f.steps[0].lags[1]: it should be greater than or equal to 1"),
        ("", "lags = { b = [1] }", "lags names 'b', which is not one of the inputs"),
        ("", "categories = { a = 250 }\nlags = { a = [1, 2, 3, 4] }", "1,250 inputs; the limit is 1,000"),
        ("", f"lags = {list(range(1, 9000))}", "lags: it should have at most 256 items"),
        ("", "[[flows.f.steps]]\n" * 100, "flows.f.steps: it should have at most 100 items"),
        ("", "tolerance = 5", "flows.f.steps[0].tolerance: it should be a duration with a unit"),
        ("", 'dead_time = "4d"', "max_wait must be longer than dead_time"),
        ("", "label_range = [2, 1]", "label_range: it should be [lowest, highest]"),
        ("", 'model = "none.model"', "none.model: No such file or directory"),
        ("", 'model = "p.toml"', "p.toml is not a streamcell LocalRBF model"),
        (
            'time = { field = "t", zoen = "UTC" }',
            "",
            "flows.f.time.zoen is not a setting; did you mean zone?",
        ),
        ('quality = { feild = "q" }', "", "flows.f.quality.feild is not a setting; did you mean field?"),
        ('key = "${NOT_SET}"', "", "flows.f.key needs the environment variable NOT_SET"),
        (LAB + " }", "", "flows.f.labels needs `id`"),
        (LAB + ', idd = "n" }', "", "flows.f.labels.idd is not a setting; did you mean id?"),
        (
            LAB + ', id = "n", tolerance = "1m" }',
            "",
            "flows.f.labels.tolerance is not a setting here; it belongs in a step",
        ),
        ("", 'key = "unit"', "flows.f.steps[0].key is not a setting here; it belongs in the flow's table"),
        ('queries = { type = "file", path = "q.csv" }', "", "flows.f.queries.sink is required"),
        ('labels = { type = "kafka", topic = "l", id = "n" }', "", "kafka.brokers is required"),
        ('"a\\nb" = 1', "", "flows.f.a\\nb is not a setting"),
        ("key = ", "", "line 5"),
        ("key = \u201cunit\u201d", "", "column 7): it has a left double quotation mark there"),
        ("", 'max_waiting = "5"', "flows.f.steps[0].max_waiting: it should be a whole number"),
    ],
)
def test_a_mistake_is_named(load, flow, step, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(SMALL % (flow, step))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sc.RBFStep(input=["a"], target="y"), "input is not a setting; did you mean inputs?"),
        (lambda: sc.RBFStep(inputs="a", target="y"), "inputs: it should be a list, in square brackets"),
        (lambda: sc.FuzzyStep(inputs=["a"]), "target is required"),
        (lambda: sc.FileSource("t.csv"), "FileSource takes its settings by name, as in path=..."),
        (
            lambda: sc.FileSink(path="t.txt"),
            't.txt must end in .csv, .jsonl or .parquet; for a folder, set format = "parquet"',
        ),
        (
            lambda: sc.Kafka(brokers=["h:1"], sasl={"username": "u", "pasword": "hunter2"}),
            "sasl.pasword is not a setting; did you mean password?",
        ),
    ],
)
def test_a_mistake_in_python_is_named_in_the_same_way(make, message):
    with pytest.raises(InputError) as refusal:
        make()
    assert str(refusal.value) == message


def test_what_is_no_configuration_is_refused(load, tmp_path):
    for content, message in [
        (b"\xff\xfe", "UTF-8"),
        (b"#" * 2**21, "too large"),
        (b"a=" + b"[" * 9000, "deep"),
        (b"a." * 200_000 + b"b=1", "deep"),
        (b"a=" + b"9" * 9000, "not TOML.*9000 digits$"),
    ]:
        with pytest.raises(InputError, match=message):
            load(content)
    with pytest.raises(InputError, match=r"cannot read .*absent\.toml: No such file"):
        load_pipeline(tmp_path / "absent.toml")


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from places(item, (*path, key))


ODD_VALUES = [
    *(0, -1, 10**18, 1.5, float("nan"), float("inf"), True),
    *("", " ", "a\nb", "\0", "~nobody/x.csv", "x" * 5000, "1e400s", "../..", "{", "%"),
    *([], [[]], [0], [""], ["a", "a"], [{}], {}, {"": ""}, {"type": 1}, {"type": "file"}, {"a": {"b": []}}),
]


@pytest.mark.parametrize("seed", range(3))
def test_any_wrong_configuration_gives_one_line_that_names_the_key(load, seed):
    rng, original, refused = random.Random(seed), tomllib.loads(FULL), 0
    for *path, key in list(places(original)) * 3:
        document = table = copy.deepcopy(original)
        for part in path:
            table = table[part]
        edit = rng.choice(["replace"] * 4 + ["drop", "misspell"])
        if edit == "replace":
            table[key] = rng.choice(ODD_VALUES)
        elif edit == "drop" or isinstance(key, int):
            del table[key]
        else:
            table[f"{key}x"] = table.pop(key)
        message = None
        try:
            load("\n".join(f"{name} = {as_toml(value)}" for name, value in document.items()))
        except InputError as error:
            message = str(error).partition("p.toml: ")[2]
        if message is not None:
            refused += 1
            # A field's name inside a setting is the user's own, and may be faulted where it is used.
            names = [name for name in (*path, key) if isinstance(name, str)][-2:]
            assert any(name in message for name in names) or "flows.column.steps" in message, (
                path,
                key,
                message,
            )
            assert message.isprintable()
            assert len(message) < 400
            assert not re.search(r"pydantic|function-|constrained-|list\[|Input should", message), message
    assert refused > 200


@given(
    st.lists(
        st.tuples(st.integers(0, len(FULL)), st.integers(0, 9), st.binary(max_size=3)), min_size=1, max_size=3
    )
)
def test_any_damage_to_the_text_gives_one_line(tmp_path_factory, edits):
    path, content = tmp_path_factory.getbasetemp() / "damaged.toml", bytearray(FULL.encode())
    for place, length, new in edits:
        content[place : place + length] = new
    path.write_bytes(content)
    try:
        load_pipeline(path)
    except InputError as error:
        assert str(error).isprintable()  # noqa: PT017
