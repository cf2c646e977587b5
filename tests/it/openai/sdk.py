"""Drives SmolLM2, with the Hermes template and a context of 512, through OpenAI's SDK."""

import json
import math
import unittest
from typing import Any

import openai
import pydantic

MODEL = "smol"
COUNT = "1, 2, 3, 4, 5,"
COUNTED = " 6, 7, 8, 9,"
STORY = "Once upon a time"
HELLO: list[Any] = [{"role": "user", "content": "Tell me a story."}]


def tool(name: str, **parameters: Any) -> Any:
    schema = {"parameters": {"type": "object", "properties": parameters, "required": list(parameters)}}
    return {"type": "function", "function": {"name": name} | (schema if parameters else {})}


def ask(city: str) -> Any:
    return {"role": "user", "content": f"Weather in {city}?"}


def example(city: str) -> list[Any]:
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    calls = [{"id": city, "type": "function", "function": function}]
    return [ask(city), {"role": "assistant", "reasoning_content": "I need a tool.", "tool_calls": calls}]


WEATHER = tool("weather", city={"enum": ["Paris", "Oslo", "Rome"]})
ROME = [*example("Paris"), *example("Oslo"), ask("Rome")]


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.client = self.enterContext(openai.OpenAI(api_key="unused", max_retries=0))
        # By default the SDK lets a reply that breaks its schema pass.
        self.strict = self.enterContext(openai.OpenAI(api_key="unused", _strict_response_validation=True))

    def complete(self, prompt: Any, **options: Any) -> Any:
        options.setdefault("temperature", 0)
        return self.client.completions.create(model=MODEL, prompt=prompt, **options)

    def chat(self, messages: list[Any], **options: Any) -> Any:
        options.setdefault("temperature", 0)
        return self.strict.chat.completions.create(model=MODEL, messages=messages, **options)

    def post(self, path: str, **body: Any) -> Any:
        return self.client.post(str(self.client.base_url.join(path)), body=body, cast_to=object)


class Choices(Case):
    def test_seeded_choices_differ_and_repeat_index_by_index(self) -> None:
        options = {"temperature": 1, "max_tokens": 32, "seed": 7}
        reply = self.complete(STORY, n=4, **options)
        self.assertEqual([choice.index for choice in reply.choices], [0, 1, 2, 3])
        texts = [choice.text for choice in reply.choices]
        self.assertEqual(len(set(texts)), 4)
        streamed = [""] * 4
        for chunk in self.complete(STORY, n=4, stream=True, **options):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
        self.assertEqual(streamed, texts)
        alone = self.complete(STORY, **options | {"max_tokens": 4}).choices[0].text
        self.assertEqual(alone, texts[0][: len(alone)])

    def test_each_choice_of_a_chat_has_its_role_and_finish_once(self) -> None:
        chunks = list(self.chat(HELLO, n=3, max_completion_tokens=3, stream=True))
        choices = [choice for chunk in chunks for choice in chunk.choices]
        self.assertEqual(sorted(choice.index for choice in choices if choice.delta.role), [0, 1, 2])
        self.assertEqual(sorted(choice.index for choice in choices if choice.finish_reason), [0, 1, 2])
        self.assertEqual(len({chunk.id for chunk in chunks}), 1)

    def test_lists_of_prompts(self) -> None:
        prompts = [COUNT, "a, b, c, d,"]
        ids = [self.post("/tokenize", prompt=prompt)["tokens"] for prompt in prompts]
        self.assertEqual(self.post("/detokenize", tokens=ids[0])["prompt"], COUNT)
        for prompt in (prompts, ids):
            reply = self.complete(prompt, n=2, best_of=2, max_tokens=2)
            self.assertEqual([choice.text for choice in reply.choices], [" 6", " 6", " e,", " e,"])
            self.assertEqual((reply.usage.prompt_tokens, reply.usage.completion_tokens), (14 + 8, 8))

    def test_only_the_last_chunk_has_usage(self) -> None:
        for n in (1, 2):
            *chunks, last = self.complete(
                COUNT, n=n, max_tokens=12, stream=True, stream_options={"include_usage": True}
            )
            self.assertTrue(all(chunk.usage is None and chunk.choices for chunk in chunks))
            usage = (last.usage.prompt_tokens, last.usage.completion_tokens, last.usage.total_tokens)
            self.assertEqual((last.choices, usage), ([], (14, 12 * n, 14 + 12 * n)))


class Options(Case):
    def test_an_echo_scores_the_prompt_as_generation_does(self) -> None:
        made = self.complete(COUNT, max_tokens=12, logprobs=1, echo=True).choices[0]
        ids = self.post("/tokenize", prompt=COUNT + COUNTED)["tokens"]
        scored = self.complete([ids], max_tokens=0, logprobs=1, echo=True).choices[0]
        (streamed,) = next(iter(self.complete(ids, max_tokens=0, logprobs=1, echo=True, stream=True))).choices
        for choice in (made, scored, streamed):
            scores = choice.logprobs
            self.assertEqual((choice.text, choice.finish_reason), (COUNT + COUNTED, "length"))
            self.assertEqual((scores.tokens, scores.text_offset), (list(COUNT + COUNTED), list(range(26))))
            self.assertEqual((scores.token_logprobs[0], scores.top_logprobs[0]), (None, None))
            for got, want in zip(scores.token_logprobs[1:], made.logprobs.token_logprobs[1:], strict=True):
                self.assertAlmostEqual(got, want, places=3)
        plain = self.complete(COUNT, max_tokens=0, echo=True)
        self.assertEqual((plain.choices[0].text, plain.choices[0].logprobs), (COUNT, None))
        self.assertEqual(plain.usage.completion_tokens, 0)

    def test_logprobs_are_finite_where_one_candidate_is_left(self) -> None:
        narrowings: list[Any] = [{"top_p": 0.01}, {"tools": [WEATHER], "tool_choice": "required"}]
        for narrow in narrowings:
            reply = self.chat(HELLO, temperature=1, max_tokens=4, logprobs=True, top_logprobs=5, **narrow)
            positions = reply.choices[0].logprobs.content
            scores = [it.logprob for position in positions for it in (position, *position.top_logprobs)]
            self.assertEqual(len(scores), 4 * 6)
            self.assertTrue(all(math.isfinite(score) and -9999 <= score <= 0 for score in scores))

    def test_a_chat_without_a_limit_fills_the_context(self) -> None:
        (word,) = self.post("/tokenize", prompt=" cat")["tokens"]
        messages = [{"role": "user", "content": " cat" * 495}]
        for _ in range(2):
            reply = self.chat(messages, logit_bias={word: 100}, max_tokens=None, stop=None, n=None, tools=None)
            choice, left = reply.choices[0], 512 - reply.usage.prompt_tokens
            self.assertEqual((choice.message.content, choice.finish_reason), (" cat" * left, "length"))
        self.assertEqual(reply.usage.prompt_tokens_details.cached_tokens, 496)

    def test_parts_and_the_developer_role_are_their_plain_forms(self) -> None:
        parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
        newer = self.post("/tokenize", messages=[{"role": "developer", "content": parts}])
        self.assertEqual(newer, self.post("/tokenize", messages=[{"role": "system", "content": "a\nb"}]))

    def test_errors_name_their_field(self) -> None:
        unenforceable = tool("f", a={"$ref": "#/$defs/missing"})
        cases: list[tuple[Any, Any, dict[str, Any], str, str]] = [
            (self.complete, "a", {"n": 129}, "n", "1 to 128"),
            (self.complete, ["a"] * 9, {"n": 128}, "prompt", "1024"),
            (self.complete, ["a", ""], {}, "prompt", "empty"),
            (self.complete, "a", {"best_of": 2}, "best_of", "only as 1"),
            (self.complete, "a", {"suffix": "b"}, "suffix", "only as"),
            (self.complete, "a", {"max_tokens": 0}, "max_tokens", "at least 1"),
            (self.chat, HELLO, {"extra_body": {"echo": True}}, "echo", "only as false"),
            (self.chat, HELLO, {"verbosity": "low"}, "verbosity", "only as"),
            (self.chat, HELLO, {"tools": [{"type": "custom"}]}, "tools", "function"),
            (self.chat, HELLO, {"tools": [tool("a b")]}, "tools", "name"),
            (self.chat, HELLO, {"tools": [WEATHER, WEATHER]}, "tools", "rename"),
            (self.chat, HELLO, {"tools": [unenforceable], "tool_choice": "required"}, "tools", "enforced"),
            (self.chat, HELLO, {"tools": [WEATHER], "tool_choice": tool("other")}, "tool_choice", "other"),
            (self.chat, HELLO, {"tools": [WEATHER], "tool_choice": "any"}, "tool_choice", "required"),
            (self.chat, HELLO, {"tool_choice": "required"}, "tool_choice", "no tools"),
        ]
        for send, prompt, options, param, fragment in cases:
            with self.subTest(options), self.assertRaisesRegex(openai.BadRequestError, fragment) as refusal:
                send(prompt, **options)
            self.assertEqual(refusal.exception.param, param)


class Tools(Case):
    def test_the_model_calls_a_tool_after_it_has_reasoned(self) -> None:
        choice = self.chat(ROME, tools=[WEATHER], seed=1).choices[0]
        message = choice.message
        self.assertEqual(
            (message.content, message.reasoning, choice.finish_reason), (None, "I need a tool.", "tool_calls")
        )
        (call,) = message.tool_calls
        self.assertEqual((call.function.name, json.loads(call.function.arguments)), ("weather", {"city": "Rome"}))

        choices = [chunk.choices[0] for chunk in self.chat(ROME, tools=[WEATHER], seed=1, stream=True)]
        self.assertEqual("".join(getattr(it.delta, "reasoning_content", "") for it in choices), message.reasoning)
        self.assertEqual("".join(it.delta.content or "" for it in choices), "")
        deltas = [delta for it in choices for delta in it.delta.tool_calls or []]
        self.assertEqual(
            [(it.id, it.function.name) for it in deltas if it.id or it.function.name], [(call.id, "weather")]
        )
        self.assertEqual("".join(it.function.arguments for it in deltas), call.function.arguments)
        self.assertEqual(choices[-1].finish_reason, "tool_calls")

        # The reply goes back as the SDK gives it, with the call's result.
        result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
        history = self.post("/tokenize", messages=[ask("Rome"), message.model_dump(), result])
        self.assertEqual(history, self.post("/tokenize", messages=[*example("Rome"), result]))

    def test_with_no_choice_a_call_is_text(self) -> None:
        choice = self.chat(ROME, tools=[WEATHER], tool_choice="none", max_tokens=20).choices[0]
        self.assertTrue(choice.message.content.startswith("<tool_call>"), choice)
        self.assertIsNone(choice.message.tool_calls)

    def test_a_strict_call_fits_though_the_model_wants_another_city(self) -> None:
        strict = tool("weather", city={"enum": ["Paris", "Oslo"]})
        strict["function"]["strict"] = True
        (call,) = self.chat(ROME, tools=[strict], seed=1).choices[0].message.tool_calls
        self.assertIn(json.loads(call.function.arguments), [{"city": "Paris"}, {"city": "Oslo"}])

    def test_a_response_format_leaves_room_for_a_call(self) -> None:
        options = {"tools": [WEATHER], "response_format": {"type": "json_object"}, "seed": 1}
        (call,) = self.chat(ROME, **options).choices[0].message.tool_calls
        self.assertEqual(json.loads(call.function.arguments), {"city": "Rome"})

    def test_required_calls_fit_their_schemas(self) -> None:
        options = {"tools": [WEATHER, tool("now")], "parallel_tool_calls": False, "temperature": 1, "seed": 3}
        allowed = [("now", {}), *(("weather", {"city": city}) for city in ("Paris", "Oslo", "Rome"))]
        reply = self.chat(HELLO, tool_choice="required", n=3, **options)
        for choice in reply.choices:
            (call,) = choice.message.tool_calls
            self.assertIn((call.function.name, json.loads(call.function.arguments)), allowed)
            self.assertEqual((choice.message.content, choice.finish_reason), (None, "tool_calls"))
        self.assertEqual(len({choice.message.tool_calls[0].id for choice in reply.choices}), 3)

    def test_a_named_tool_with_references_parses_from_a_stream(self) -> None:
        class Switch(pydantic.BaseModel):
            on: bool

        class Lamp(pydantic.BaseModel):
            switch: Switch

        tools = [tool("now"), openai.pydantic_function_tool(Lamp)]
        with self.strict.chat.completions.stream(
            model=MODEL, messages=HELLO, temperature=0, tools=tools, tool_choice=tool("Lamp")
        ) as stream:
            (call,) = stream.get_final_completion().choices[0].message.tool_calls or []
        self.assertIsInstance(call.function.parsed_arguments, Lamp)


if __name__ == "__main__":
    unittest.main()
