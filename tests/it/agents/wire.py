"""Replies, events and errors as they are sent, held strictly to the SDKs' own types."""

import unittest
from typing import Any

import anthropic
import openai
import pydantic
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

MODEL = "smol"
ROME: Any = [{"role": "user", "content": "Weather in Rome?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": CITY}
COUNT: Any = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3, 4, 5,"}]


def strictly(kind: Any, json: str) -> Any:
    return pydantic.TypeAdapter(kind).validate_json(json, strict=True)


def validated(api: Any, whole: Any, event: Any, **request: Any) -> tuple[Any, list[Any]]:
    """The reply to `request`, and its events when it is streamed."""
    with api.with_streaming_response.create(model=MODEL, **request) as reply:
        answer = strictly(whole, reply.text())
    with api.with_streaming_response.create(model=MODEL, stream=True, **request) as reply:
        data = [line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: {")]
    adapter = pydantic.TypeAdapter(event)
    return answer, [adapter.validate_json(json, strict=True) for json in data]


class OpenAI(unittest.TestCase):
    def setUp(self) -> None:
        self.client = self.enterContext(openai.OpenAI())

    def test_chat_completions(self) -> None:
        request = {"tools": [{"type": "function", "function": WEATHER}], "stream_options": {"include_usage": True}}
        api = self.client.chat.completions
        answer, chunks = validated(api, ChatCompletion, ChatCompletionChunk, messages=ROME, **request)
        self.assertEqual([it.choices[0].finish_reason for it in (answer, chunks[-2])], ["tool_calls"] * 2)

    def test_responses(self) -> None:
        cases: list[tuple[dict[str, Any], list[str], str]] = [
            ({"tools": [{"type": "function"} | WEATHER]}, ["reasoning", "function_call"], "response.completed"),
            ({"max_output_tokens": 3}, ["message"], "response.incomplete"),
        ]
        for request, items, last in cases:
            answer, events = validated(self.client.responses, Response, ResponseStreamEvent, input=ROME, **request)
            self.assertEqual(([item.type for item in answer.output], events[-1].type), (items, last))


class Anthropic(unittest.TestCase):
    def setUp(self) -> None:
        self.client = self.enterContext(anthropic.Anthropic())

    def message(self, **request: Any) -> Any:
        """The reply to `request`, which the SDK also has to make of the stream."""
        request.setdefault("max_tokens", 64)
        # Call ids follow from the seed.
        request["extra_body"] = {"seed": 1}
        types = anthropic.types.Message, anthropic.types.RawMessageStreamEvent
        answer, events = validated(self.client.messages, *types, **request)
        self.assertEqual((events[0].type, events[-1].type), ("message_start", "message_stop"))
        with self.client.messages.stream(model=MODEL, **request) as stream:
            streamed = stream.get_final_message()
        same: Any = {"include": {"content", "stop_reason", "stop_sequence"}, "exclude_none": True, "warnings": False}
        self.assertEqual(streamed.model_dump(**same), answer.model_dump(**same))
        return streamed

    def test_thinking_a_call_and_the_cache(self) -> None:
        request: Any = {"messages": ROME, "tools": [{"name": "weather", "input_schema": CITY}]}
        answer = self.message(**request)
        thought, call = answer.content
        self.assertEqual((thought.thinking, call.name, call.input), ("I need a tool.", "weather", {"city": "Rome"}))
        self.assertEqual(answer.stop_reason, "tool_use")

        prompt = self.client.messages.count_tokens(model=MODEL, **request).input_tokens
        uncached = (prompt - 1) % 16 + 1
        self.assertEqual(
            (answer.usage.input_tokens, answer.usage.cache_read_input_tokens), (uncached, prompt - uncached)
        )

    def test_a_prefill_is_continued_up_to_a_stop_sequence(self) -> None:
        answer = self.message(messages=COUNT, stop_sequences=["never", ", 8"])
        self.assertEqual(
            (answer.content[0].text, answer.stop_reason, answer.stop_sequence), (" 6, 7", "stop_sequence", ", 8")
        )

    def test_thinking_ends_at_its_budget(self) -> None:
        answer = self.message(messages=ROME, max_tokens=12, thinking={"type": "enabled", "budget_tokens": 3})
        self.assertEqual([block.type for block in answer.content], ["thinking", "text"])

    def test_errors(self) -> None:
        cases: list[tuple[Any, dict[str, Any], type[anthropic.APIStatusError], str]] = [
            (self.client, {"max_tokens": -1}, anthropic.BadRequestError, "invalid_request_error"),
            (self.client, {"model": "other"}, anthropic.NotFoundError, "not_found_error"),
            (self.client.with_options(api_key="wrong"), {}, anthropic.AuthenticationError, "authentication_error"),
        ]
        for client, request, exception, kind in cases:
            with self.subTest(kind), self.assertRaises(exception) as refusal:
                client.messages.create(**{"model": MODEL, "max_tokens": 1, "messages": ROME} | request)
            self.assertEqual(strictly(anthropic.types.ErrorResponse, refusal.exception.response.text).error.type, kind)


if __name__ == "__main__":
    unittest.main()
