import subprocess
import sys

RUN = """
import sys
from streamcell.cli import main
import streamcell.connectors.kafka.sink, streamcell.connectors.kafka.source
try:
    main(["check", sys.argv[1]])
finally:
    print(sorted({"polars", "sqlglot", "fastavro", "google.protobuf", "jsonschema_rs"} & sys.modules.keys()))
"""


def test_a_flow_does_not_load_the_libraries_of_what_it_does_not_use(tmp_path):
    (tmp_path / "t.csv").write_text("t,a\n1700000000,1\n")
    (tmp_path / "p.toml").write_text("""
        name = "p"
        [flows.f]
        source = { type = "file", path = "t.csv" }
        time = "t"
        [[flows.f.steps]]
        type = "assemble"
        tags = ["a"]
        every = "1s"
        max_age = "1s"
        sink = { type = "file", path = "o.csv" }
    """)
    result = subprocess.run([sys.executable, "-c", RUN, tmp_path / "p.toml"], capture_output=True, text=True)
    assert result.stdout.splitlines()[-2:] == ["The configuration is good. Nothing was written.", "[]"]
