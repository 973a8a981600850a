"""A stand-in for a Schema Registry on loopback, written from Confluent's published API.

It checks backward compatibility of Avro with Apache's own checker. For the other formats it checks only that no
field was dropped or retyped. It gives a Protobuf schema back in the form that it was registered in.
"""

import base64
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class StandInRegistry:
    def __init__(self, login=None, tls=None):
        self.login = login
        """The Authorization header that it demands."""
        self.outage = None
        """An HTTP status with which it answers everything, or "hang up"."""
        self.schemas, self.subjects, self.requests = [], {}, []
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.registry = self
        self._server.handle_error = lambda *_: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, method, path, query, body):
        with self._lock:
            if found := re.fullmatch(r"/schemas/(id|guid)s/(.+)", path):
                schema = next((own for own in self.schemas if str(own[found[1]]) == found[2]), None)
                return (200, _shown(schema, query)) if schema else _error(40403, "Schema not found")
            if not (found := re.fullmatch(r"/subjects/([^/]+)(/versions)?(?:/(\w+))?", path)):
                return _error(404, "HTTP 404 Not Found")
            subject = unquote(found[1])
            versions = self.subjects.get(subject, [])
            if method == "POST":
                given = {key: body[key] for key in ("schema", "schemaType", "references") if body.get(key)}
                if given.get("schemaType") == "AVRO":
                    del given["schemaType"]
                schema = next((own for own in self.schemas if own == given | _names(own["id"])), None)
                if schema not in versions:
                    if not found[2]:
                        return _error(40403, "Schema not found")
                    if versions and not _is_compatible(versions[-1], given):
                        return _error(409, "Schema being registered is incompatible with an earlier schema")
                    if not schema:
                        self.schemas.append(schema := given | _names(len(self.schemas) + 1))
                    versions = self.subjects[subject] = [*versions, schema]
                return 200, schema | {"subject": subject, "version": versions.index(schema) + 1}
            number = len(versions) if found[3] == "latest" else int(found[3])
            if not 0 < number <= len(versions):
                return _error(40402 if versions else 40401, "Not found")
            return 200, _shown(versions[number - 1], query) | {"subject": subject, "version": number}


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        registry, address = self.server.registry, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        registry.requests.append(f"{self.command} {address.path}")
        if (outage := registry.outage) == "hang up":
            return
        if outage:
            status, answer = outage, "<html>The proxy has no upstream</html>"
        elif registry.login and self.headers.get("Authorization") != registry.login:
            status, answer = _error(401, "Unauthorized")
        else:
            status, answer = registry.answer(self.command, address.path, dict(parse_qsl(address.query)), body)
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = respond

    def log_message(self, *_):
        pass


def _names(number):
    return {"id": number, "guid": str(uuid.uuid5(uuid.NAMESPACE_OID, str(number)))}


def _error(code, message):
    return int(str(code)[:3]), {"error_code": code, "message": message}


def _shown(schema, query):
    is_text = schema.get("schemaType") == "PROTOBUF" and query.get("format") != "serialized"
    return schema | {"schema": "// Not asked for as serialized."} if is_text else schema


def _is_compatible(old, new):
    if old.get("schemaType") != new.get("schemaType"):
        return False
    if old.get("references") or new.get("references"):
        return True
    if new.get("schemaType") == "JSON":
        before, after = (json.loads(schema["schema"]) for schema in (old, new))
        return before.get("additionalProperties") is False and all(
            set(field["type"]) <= set(after["properties"].get(name, {}).get("type", ()))
            for name, field in before["properties"].items()
        )
    if new.get("schemaType") == "PROTOBUF":
        from google.protobuf.descriptor_pb2 import FileDescriptorProto

        before, after = (FileDescriptorProto.FromString(base64.b64decode(s["schema"])) for s in (old, new))
        return all(field in after.message_type[0].field for field in before.message_type[0].field)
    from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType
    from avro.schema import parse

    result = ReaderWriterCompatibilityChecker().get_compatibility(parse(new["schema"]), parse(old["schema"]))
    return result.compatibility is SchemaCompatibilityType.compatible
