"""Holds the OpenAPI document to the server that sends it.

The arguments are its address, that of a server with a model for embeddings, and every route's path.
"""

import json
import sys
import unittest
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection, HTTPMessage
from typing import Any

import jsonschema

ADDRESS, POOLING_ADDRESS, *ROUTES = sys.argv[1:]
JSON = "application/json"


def send(method: str, path: str, body: Any = None) -> tuple[int, HTTPMessage, bytes]:
    address = POOLING_ADDRESS if path.endswith(("/embeddings", "/rerank", "/score")) else ADDRESS
    with closing(HTTPConnection(address)) as connection:
        connection.request(method, path, body and json.dumps(body))
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()


def flattened(node: Any, document: Any) -> Any:
    """`node` with its references replaced, and each `allOf` merged into the schema that has it."""
    if isinstance(node, list):
        return [flattened(item, document) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        _, _, kind, name = node["$ref"].split("/")
        return flattened(document["components"][kind][name], document)
    node = {key: flattened(value, document) for key, value in node.items()}
    for base in node.pop("allOf", []):
        node["properties"] = base["properties"] | node["properties"]
        node["required"] = base.get("required", []) + node.get("required", [])
    return node


def closed(schema: Any) -> Any:
    """`schema`, in which an object that lists properties may have no others."""
    if not isinstance(schema, dict):
        return schema
    only_these = {"additionalProperties": False} if "properties" in schema else {}
    return only_these | {key: closed(value) for key, value in schema.items()}


DOCUMENT = json.loads(send("GET", "/openapi.json")[2])
PATHS = flattened(DOCUMENT["paths"], DOCUMENT)


def methods(path: str) -> dict[str, Any]:
    return {key.upper(): operation for key, operation in PATHS[path].items() if key != "parameters"}


def operations() -> Iterator[tuple[str, str, Any]]:
    return ((method, path, operation) for path in PATHS for method, operation in methods(path).items())


def is_for_admins(operation: Any) -> bool:
    """The server has no admin key, so it refuses these."""
    return "admin" in operation.get("tags", [])


def bodies() -> Iterator[tuple[str, Any, Any]]:
    for _, path, operation in operations():
        if "requestBody" in operation and not is_for_admins(operation):
            yield path, operation, operation["requestBody"]["content"][JSON]


def concrete(path: str) -> str:
    """`path` for the served model, or for a new stored response."""
    if "{id}" not in path:
        return path.format(name="tiny", version=1)
    _, _, response = send("POST", "/v1/responses", {"input": "Hi", "max_output_tokens": 1})
    return path.format(id=json.loads(response)["id"])


class Document(unittest.TestCase):
    def check(self, method: str, path: str, operation: Any, body: Any) -> tuple[int, bytes]:
        """Sends a request, whose reply has to be one that `operation` describes."""
        status, headers, reply = send(method, concrete(path), body)
        responses = operation["responses"]
        content = (responses.get(str(status)) or responses["default"]).get("content", {})
        if reply or content:
            schema = content[headers.get_content_type()].get("schema")
            if schema:
                jsonschema.validate(json.loads(reply), closed(schema))
        return status, reply

    def test_it_has_the_version_of_the_server(self) -> None:
        self.assertEqual(json.loads(send("GET", "/version")[2]), {"version": DOCUMENT["info"]["version"]})

    def test_it_has_every_route_and_method_and_no_other(self) -> None:
        self.assertEqual(set(PATHS), {route.replace("{*", "{") for route in ROUTES})
        for path in PATHS:
            allowed = send("TRACE", concrete(path))[1]["allow"]
            self.assertEqual(set(allowed.split(",")) - {"HEAD"}, set(methods(path)), path)

    def test_each_example_gets_the_reply_that_is_described(self) -> None:
        for method, path, operation in operations():
            with self.subTest(f"{method} {path}"):
                example = None
                if "requestBody" in operation:
                    body = operation["requestBody"]["content"][JSON]
                    jsonschema.validate(example := body["example"], closed(body["schema"]))
                status, reply = self.check(method, path, operation, example)
                self.assertEqual(status, 403 if is_for_admins(operation) else 200, reply)

    def test_each_field_is_read_and_each_required_one_is_missed(self) -> None:
        for path, operation, body in bodies():
            schema = body["schema"]
            faults = [(name, 0.5 if it.get("type") != "number" else "a") for name, it in schema["properties"].items()]
            for name, value in [*faults, *((name, None) for name in schema.get("required", []))]:
                with self.subTest(f"{path} with {name}={value}"):
                    status, reply = self.check("POST", path, operation, body["example"] | {name: value})
                    self.assertEqual(status, 400)
                    self.assertIn(name.encode(), reply)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
