"""Asks the SmolLM2 server at OPENAI_BASE_URL for structured output with OpenAI's SDK."""

import json
import unittest
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jsonschema
import openai
import pydantic
from openai.types.chat import ChatCompletionMessageParam

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION: list[ChatCompletionMessageParam] = [{"role": "user", "content": "What is the capital of France?"}]
ANSWERS_PER_SCHEMA = 10


def record(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


BOOLEAN = {"type": "boolean"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
WORD = {"type": "string", "minLength": 2, "maxLength": 8}
SCHEMAS: list[dict[str, Any]] = [
    record(ok=BOOLEAN),
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 99}),
    record(a=record(b=record(c={"type": "null"}))),
    record(**{'é "q"\n': DIGIT}),
    record(city={"type": "string"}),
    {"enum": ["red", "🦀", 7, None, {"a": [1]}]},
    {"const": {"v": [True, "x"]}},
    record(x={"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25}),
    {"type": "integer", "multipleOf": 7, "minimum": 100, "maximum": 999},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "ipv4"},
    {"type": ["boolean", "null"]},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, BOOLEAN], "items": False, "minItems": 2},
    {"anyOf": [record(n=DIGIT), {"type": "array", "items": BOOLEAN, "maxItems": 2}]},
    {"oneOf": [record(kind={"const": "a"}, n=DIGIT), record(kind={"const": "b"})]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    record(x={"$ref": "#/$defs/d"}, y={"$ref": "#/$defs/d"}) | {"$defs": {"d": DIGIT}, "required": ["y"]},
    {"type": "object", "additionalProperties": BOOLEAN, "minProperties": 1, "maxProperties": 1},
]


class City(pydantic.BaseModel):
    name: Literal["London", "Paris"]
    is_capital: bool


class StructuredOutput(unittest.TestCase):
    def setUp(self) -> None:
        self.client = self.enterContext(openai.OpenAI(api_key="unused", max_retries=0))

    def sample(self, index: int) -> bool:
        """Whether the answer is complete, in which case it has been validated."""
        schema = SCHEMAS[index % len(SCHEMAS)]
        reply = self.client.completions.create(
            model=MODEL,
            prompt="JSON:",
            max_tokens=32,
            temperature=1,
            seed=index,
            extra_body={"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}},
        )
        choice = reply.choices[0]
        if choice.finish_reason == "length":
            return False
        self.assertEqual(choice.finish_reason, "stop")
        jsonschema.validate(json.loads(choice.text), schema, format_checker=jsonschema.FormatChecker())
        return True

    def test_sampled_answers_validate_or_run_out_of_tokens(self) -> None:
        with ThreadPoolExecutor(100) as clients:
            complete = list(clients.map(self.sample, range(len(SCHEMAS) * ANSWERS_PER_SCHEMA)))
        print(f"{sum(complete)} of {len(complete)} answers are complete and valid")
        for index, schema in enumerate(SCHEMAS):
            self.assertTrue(any(complete[index :: len(SCHEMAS)]), f"no answer was complete for {schema}")

    def test_a_pydantic_model_is_parsed(self) -> None:
        reply = self.client.chat.completions.parse(model=MODEL, messages=QUESTION, temperature=0, response_format=City)
        self.assertIsInstance(reply.choices[0].message.parsed, City)

    def test_a_streamed_json_object(self) -> None:
        chunks = self.client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": 'Repeat this JSON: {"city": "Paris"}'}],
            temperature=0,
            max_tokens=60,
            stream=True,
            response_format={"type": "json_object"},
        )
        self.assertIsInstance(json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)), dict)

    def test_structured_outputs(self) -> None:
        for outputs, pattern in [
            ({"choice": ["London", "Paris"]}, "^Paris$"),
            ({"regex": r"It is [A-Z][a-z]{4}\."}, r"^It is Paris\.$"),
            ({"json": json.dumps(DIGIT)}, r"^\d$"),
        ]:
            reply = self.client.chat.completions.create(
                model=MODEL, messages=QUESTION, temperature=0, extra_body={"structured_outputs": outputs}
            )
            self.assertRegex(reply.choices[0].message.content or "", pattern)
            self.assertEqual(reply.choices[0].finish_reason, "stop")

    def test_errors_name_their_cause(self) -> None:
        unique = {"schema": {"type": "array", "uniqueItems": True}, "strict": True}
        for body, cause in [
            ({"response_format": {"type": "json_schema", "json_schema": unique}}, "uniqueItems"),
            ({"response_format": {"type": "json_schema", "json_schema": {"name": "s"}}}, "schema"),
            ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
            ({"structured_outputs": {"regex": "(a"}}, "unclosed group"),
            ({"structured_outputs": {"choice": []}}, "empty"),
            ({"structured_outputs": {"grammar": 'root ::= "a"'}}, "grammar is not supported"),
            ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "keep one"),
            ({"structured_outputs": {"json_object": True}, "min_tokens": 1}, "min_tokens"),
        ]:
            with self.assertRaisesRegex(openai.BadRequestError, cause):
                self.client.chat.completions.create(model=MODEL, messages=QUESTION, extra_body=body)


if __name__ == "__main__":
    unittest.main()
