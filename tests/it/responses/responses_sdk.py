"""Drives /v1/responses through OpenAI's SDK: SmolLM2, with the Hermes template and a context of 512."""

import itertools
import json
import unittest
from typing import Any, Literal

import openai
import pydantic
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent

MODEL = "smol"
EVENT: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(ResponseStreamEvent)
ITEM: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(ResponseItem)
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
# The events of each type of item, between those that add it and call it done.
STEPS = {
    "message": ["content_part.added", "output_text.delta", "output_text.done", "content_part.done"],
    "reasoning": ["content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"],
    "function_call": ["function_call_arguments.delta", "function_call_arguments.done"],
    "custom_tool_call": ["custom_tool_call_input.delta", "custom_tool_call_input.done"],
}


def user(content: Any) -> Any:
    return {"role": "user", "content": content}


def example(city: str) -> list[Any]:
    """SmolLM2 was not taught to call tools, but it follows examples."""
    return [
        user(f"Weather in {city}?"),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "I need a tool."}]},
        {"type": "function_call", "call_id": city, "name": "weather", "arguments": json.dumps({"city": city})},
    ]


ROME = [*example("Paris"), *example("Oslo"), user("Weather in Rome?")]


def text_of(item: Any) -> str:
    text: str = item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
    return text


def content(response: Any) -> Any:
    return response.usage.input_tokens, [(item.type, text_of(item)) for item in response.output]


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.client: Any = self.enterContext(openai.OpenAI(api_key="unused", max_retries=0))

    def send(self, input: Any, **options: Any) -> Any:
        options = {"model": MODEL, "temperature": 0, "max_output_tokens": 48, "extra_body": {"seed": 1}} | options
        return self.client.responses.with_raw_response.create(input=input, **options).http_response

    def create(self, input: Any, **options: Any) -> Any:
        return Response.model_validate_json(self.send(input, **options).read(), strict=True)

    def stream(self, input: Any, **options: Any) -> Any:
        """The last response of a stream, whose events have to add up to it."""
        lines = self.send(input, stream=True, **options).iter_lines()
        events = [EVENT.validate_json(it.removeprefix("data: "), strict=True) for it in lines if it.startswith("data")]
        self.assertEqual([event.sequence_number for event in events], list(range(len(events))))
        response = events[-1].response
        steps = ["created", "in_progress"]
        for index, item in enumerate(response.output):
            steps += ["output_item.added", *STEPS[item.type], "output_item.done"]
            added, *between, done = [event for event in events if getattr(event, "output_index", None) == index]
            self.assertEqual((added.item.id, added.item.status, done.item), (item.id, "in_progress", item))
            self.assertEqual({event.item_id for event in between}, {item.id})
            self.assertEqual("".join(getattr(event, "delta", "") for event in between), text_of(item))
        types = [kind.removeprefix("response.") for kind, _ in itertools.groupby(event.type for event in events)]
        self.assertEqual(types, [*steps, response.status])
        return response

    def count(self, input: Any, **options: Any) -> int:
        return int(self.client.responses.input_tokens.count(model=MODEL, input=input, **options).input_tokens)


class Text(Case):
    def test_a_response_is_the_chat_of_its_instructions_and_input(self) -> None:
        messages = [{"role": "system", "content": "Be brief."}, user("Tell me\na story.")]
        chat = self.client.chat.completions.create(model=MODEL, messages=messages, temperature=0, max_tokens=2)
        want = (chat.usage.prompt_tokens, [("message", chat.choices[0].message.content)])
        parts = [{"type": "input_text", "text": text} for text in ("Tell me", "a story.")]
        for run, input in [(self.create, "Tell me\na story."), (self.stream, [user(parts)])]:
            response = run(input, instructions="Be brief.", max_output_tokens=2, metadata={"a": "b"})
            self.assertEqual(content(response), want)
            self.assertEqual((response.status, response.output[0].status), ("incomplete", "incomplete"))
            self.assertEqual((response.incomplete_details.reason, response.metadata), ("max_output_tokens", {"a": "b"}))
            self.assertEqual(self.count(input, instructions="Be brief."), chat.usage.prompt_tokens)

    def test_a_structured_answer_parses(self) -> None:
        class Trip(pydantic.BaseModel):
            city: Literal["Paris", "Oslo"]
            by_train: bool

        # Without an example, the model would reason up to the limit.
        example = {"role": "assistant", "content": '{"city": "Oslo", "by_train": true}'}
        input = [user("Plan a trip."), example, user("Plan a trip.")]
        options = {"model": MODEL, "input": input, "temperature": 0, "max_output_tokens": 48, "text_format": Trip}
        whole = self.client.responses.parse(**options)
        self.assertIsInstance(whole.output_parsed, Trip)
        with self.client.responses.stream(**options) as stream:
            self.assertEqual(stream.get_final_response().output_parsed, whole.output_parsed)
        text = {"format": whole.text.format.model_dump(by_alias=True)}
        for run in (self.create, self.stream):
            response = run(input, text=text)
            self.assertEqual((response.status, response.output_text), ("completed", whole.output_text))

    def test_reasoning_follows_the_effort_the_variables_and_the_budget(self) -> None:
        budget = {"thinking_token_budget": 2}
        by_effort = self.stream("Hi", reasoning={"effort": "low"}, max_output_tokens=12, extra_body=budget)
        self.assertEqual([item.type for item in by_effort.output], ["reasoning", "message"])
        variables = {"chat_template_kwargs": {"enable_thinking": True}}
        self.assertEqual(
            content(self.create("Hi", max_output_tokens=12, extra_body=budget | variables)), content(by_effort)
        )
        self.assertLess(self.count("Hi", reasoning={"effort": "none"}), by_effort.usage.input_tokens)

    def test_log_probabilities_spell_the_text(self) -> None:
        for run in (self.create, self.stream):
            response = run("Hi", max_output_tokens=4, include=["message.output_text.logprobs"], top_logprobs=2)
            (part,) = response.output[0].content
            self.assertEqual("".join(position.token for position in part.logprobs), part.text)
            self.assertEqual([len(position.top_logprobs) for position in part.logprobs], [2] * 4)


class Tools(Case):
    def test_a_tool_loop_is_the_same_by_id_by_reference_and_by_value(self) -> None:
        for run in (self.create, self.stream):
            first = run(ROME, tools=[WEATHER])
            reasoning, call = first.output
            self.assertEqual((text_of(reasoning), first.status), ("I need a tool.", "completed"))
            self.assertEqual((call.name, json.loads(call.arguments)), ("weather", {"city": "Rome"}))
            self.assertTrue(0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens)

            result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
            options = {"tools": [WEATHER], "max_output_tokens": 8}
            want = content(run([*ROME, *first.output, result], store=False, **options))
            self.assertEqual(content(run([result], previous_response_id=first.id, **options)), want)
            references = [{"type": "item_reference", "id": item.id} for item in first.output]
            self.assertEqual(content(run([*ROME, *references, result], **options)), want)

    def test_items_give_the_prompt_that_a_chat_gives(self) -> None:
        said = {"role": "assistant", "content": [{"type": "output_text", "text": "Wait.", "annotations": []}]}
        question, reasoning, call = example("Oslo")
        custom = {"type": "custom_tool_call", "call_id": "c", "namespace": "os", "name": "run", "input": "ls"}
        results = [
            {"type": "function_call_output", "call_id": "Oslo", "output": [{"type": "input_text", "text": "Rain"}]},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "a.txt"},
        ]
        calls = [
            {"id": "Oslo", "function": {"name": "weather", "arguments": call["arguments"]}},
            {"id": "c", "function": {"name": "os.run", "arguments": '{"input": "ls"}'}},
        ]
        messages = [
            question,
            {"role": "assistant", "reasoning": "I need a tool.", "content": "Wait.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "Oslo", "content": "Rain"},
            {"role": "tool", "tool_call_id": "c", "content": "a.txt"},
        ]
        tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
        options = {"temperature": 0, "tool_choice": "none", "top_logprobs": 1}
        chat = self.client.chat.completions.create(
            model=MODEL, messages=messages, tools=tools, max_tokens=1, logprobs=True, **options
        )
        items = [question, reasoning, said, call, custom, *results]
        response = self.create(items, tools=[WEATHER], max_output_tokens=1, **options)
        (got,), (want,) = response.output[0].content[0].logprobs, chat.choices[0].logprobs.content
        self.assertEqual((response.usage.input_tokens, got.logprob), (chat.usage.prompt_tokens, want.logprob))

    def test_a_custom_tool_in_a_namespace_gets_input_that_fits_its_pattern(self) -> None:
        grammar = {"type": "grammar", "syntax": "regex", "definition": r'echo "(yes|no)"'}
        custom = {"type": "custom", "name": "run", "format": grammar}
        tools = [WEATHER, {"type": "namespace", "name": "os", "description": "A shell.", "tools": [custom]}]
        choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "os.run"}]}
        for run in (self.create, self.stream):
            (call,) = run("Go.", tools=tools, tool_choice=choice, parallel_tool_calls=False).output
            self.assertEqual((call.type, call.namespace, call.name), ("custom_tool_call", "os", "run"))
            self.assertRegex(call.input, '^echo "(yes|no)"$')

    def test_what_codex_sends_by_habit_changes_nothing(self) -> None:
        habits = {
            "tools": [WEATHER | {"strict": False}, {"type": "web_search", "external_web_access": False}],
            "reasoning": {"summary": "auto"},
            "text": {"verbosity": "low"},
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "thread",
            "store": False,
            "extra_body": {"client_metadata": {"turn_id": "1"}},
        }
        message = {"type": "message", "id": "msg_1", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
        sealed = {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"}
        response = self.stream([sealed, message], max_output_tokens=4, **habits)
        self.assertEqual(content(response), content(self.create("Hi", max_output_tokens=4, tools=[WEATHER])))
        self.assertRaises(openai.NotFoundError, self.client.responses.retrieve, response.id)


class Stored(Case):
    def test_a_response_is_fetched_listed_and_deleted(self) -> None:
        first = self.create("One", instructions="Not carried over.", max_output_tokens=2)
        result = {"type": "function_call_output", "id": "twice", "call_id": "Oslo", "output": "Rain"}
        added = [*example("Oslo"), result, result]
        second = self.stream(added, previous_response_id=first.id, max_output_tokens=2)
        self.assertEqual(second.usage.input_tokens, self.count([user("One"), *first.output, *added]))
        self.assertEqual(self.client.responses.retrieve(second.id).to_dict(), second.to_dict())

        self.client.responses.delete(first.id)
        for call in (self.client.responses.retrieve, self.client.responses.delete):
            self.assertRaises(openai.NotFoundError, call, first.id)
        listed = [item.to_dict() for item in self.client.responses.input_items.list(second.id, order="asc", limit=2)]
        items = [ITEM.validate_python(item, strict=True) for item in listed]
        self.assertEqual([item.type for item in items], ["message"] * 3 + [item["type"] for item in added[1:]])
        self.assertEqual((text_of(items[0]), items[1], items[5].id), ("One", first.output[0], "twice"))
        self.assertEqual([item.to_dict() for item in self.client.responses.input_items.list(second.id)], listed[::-1])

    def test_errors_name_their_field(self) -> None:
        image = {"type": "input_image", "image_url": "data:,"}
        unenforceable = {"type": "json_schema", "name": "a", "schema": {"$ref": "#/$defs/missing"}}
        cases: list[tuple[Any, dict[str, Any], str, str]] = [
            ("Hi", {"tools": [WEATHER, {"type": "web_search"}]}, "tools[1].type", "web_search"),
            ("Hi", {"tools": [{"type": "mcp", "server_label": "a"}]}, "tools[0].type", "mcp"),
            ("Hi", {"tools": [{"type": "function"}]}, "tools[0].name", "required"),
            ("Hi", {"tools": [WEATHER], "tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
            ("Hi", {"text": {"format": unenforceable}}, "text.format", "cannot be used"),
            ("Hi", {"background": True}, "background", "only as false"),
            ("Hi", {"conversation": "conv_1"}, "conversation", "not supported"),
            ("Hi", {"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens must be at least 1"),
            ("Hi", {"previous_response_id": "resp_1"}, "previous_response_id", "no stored response"),
            (" cat" * 600, {"truncation": "auto"}, "input", "maximum context length"),
            ([], {}, "input", "empty"),
            (user("Hi"), {}, "input", "a string or a list of items"),
            ([user([image])], {}, "input", "takes no images"),
            ([user([{"type": "input_file", "file_id": "a"}])], {}, "input[0].content[0]", "input_file"),
            ([{"role": "robot", "content": "Hi"}], {}, "input[0].role", "robot"),
            ([{"type": "web_search_call", "id": "ws_1"}], {}, "input[0].type", "web_search_call"),
            ([{"type": "function_call_output", "call_id": "c", "output": ""}], {}, "input", "not that call"),
            ([{"id": "msg_1"}], {}, "input[0].id", "no stored response"),
        ]
        for input, options, param, fragment in cases:
            with self.subTest(param), self.assertRaisesRegex(openai.APIStatusError, fragment) as refusal:
                self.send(input, stream=True, **options)
            self.assertEqual(refusal.exception.param, param)


if __name__ == "__main__":
    unittest.main()
