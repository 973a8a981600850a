"""A registry's Protobuf schema as descriptors, with the imports that a registry takes for known."""

import base64
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path

from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

DECIMAL = "confluent.type.Decimal"
_DECIMAL_FILE = """syntax = "proto3"; package confluent.type;
    message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }"""
_META_FILE = """syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";
    message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }""" + "".join(
    f"extend google.protobuf.{kind}Options {{ Meta {name}_meta = 1088; }}"
    for kind, name in zip(
        ("File", "Message", "Field", "Enum", "EnumValue"),
        ("file", "message", "field", "enum", "enum_value"),
        strict=True,
    )
)
_CONFLUENTS = {
    "confluent/meta.proto": _META_FILE,
    "confluent/type/decimal.proto": _DECIMAL_FILE,
    "confluent/types/decimal.proto": _DECIMAL_FILE,
}
_IMPORT = re.compile(r"""(?:^|;)\s*import\s+(?:public\s+|weak\s+)?["']([^"']+)["']""", re.MULTILINE)


class ProtoFile:
    def __init__(self, text: str, references: Mapping[str, str] | None = None) -> None:
        """Each text is a FileDescriptorProto in base64, or else the source of a .proto file."""
        self._texts = _CONFLUENTS | dict(references or {})
        self._pool, self._files = DescriptorPool(), FileDescriptorSet()
        self._added: set[str] = set()
        self.proto = self._add("record.schema", text)

    def message(self, indexes: list[int]) -> Descriptor:
        """By its place in the file, and then in the messages that it is nested in."""
        names, messages = [self.proto.package], self.proto.message_type
        for index in indexes:
            if not 0 <= index < len(messages):
                raise ValueError("it names a message type that the schema lacks")
            names.append(messages[index].name)
            messages = messages[index].nested_type
        found: Descriptor = self._pool.FindMessageTypeByName(".".join(filter(None, names)))
        return found

    def _add(self, name: str, text: str) -> FileDescriptorProto:
        self._added.add(name)
        file = None
        with suppress(ValueError, DecodeError):
            file = FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
        for needed in file.dependency if file else _IMPORT.findall(text):
            if needed not in self._added:
                self._add(needed, self._texts.get(needed) or _googles(needed))
        file = file or FileDescriptorSet.FromString(_compiled(text, self._files.SerializeToString())).file[0]
        file.name = name
        self._files.file.append(file)
        self._pool.Add(file)
        return file


def serialized(file: FileDescriptorProto) -> str:
    return base64.b64encode(file.SerializeToString()).decode()


def _googles(name: str) -> str:
    if not re.fullmatch(r"google/(protobuf|type)/[a-z_]+\.proto", name):
        raise ValueError(f"it imports {name}, which is not among its references")
    module = import_module(name.replace("/", ".").removesuffix(".proto") + "_pb2")
    return base64.b64encode(module.DESCRIPTOR.serialized_pb).decode()


@lru_cache(maxsize=64)
def _compiled(text: str, imports: bytes) -> bytes:
    """By protoc, which as a library would print its errors and not return them."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "schema.proto").write_text(text, encoding="utf-8")
        Path(folder, "imports").write_bytes(imports)
        run = "import sys; from grpc_tools.protoc import main; sys.exit(main(sys.argv))"
        options = ["-I.", "--descriptor_set_in=imports", "--descriptor_set_out=compiled", "schema.proto"]
        result = subprocess.run(
            [sys.executable, "-c", run, *options], cwd=folder, capture_output=True, text=True
        )
        if result.returncode:
            raise ValueError(result.stderr.strip().rpartition("\n")[2].removeprefix("schema.proto:"))
        return Path(folder, "compiled").read_bytes()
