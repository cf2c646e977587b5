"""Drives the SmolLM2 server at OPENAI_BASE_URL with OpenAI's SDK."""

import unittest

import openai
from openai.types.chat import ChatCompletionMessageParam

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNT = "1, 2, 3, 4, 5,"
COUNTED = " 6, 7, 8, 9,"
QUESTION: list[ChatCompletionMessageParam] = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."


class OpenAiSdk(unittest.TestCase):
    def setUp(self) -> None:
        # By default the SDK lets a reply that breaks its schema pass.
        client = openai.OpenAI(api_key="unused", max_retries=0, _strict_response_validation=True)
        self.client = self.enterContext(client)

    def test_models(self) -> None:
        self.assertEqual([model.id for model in self.client.models.list()], [MODEL])
        self.assertEqual(self.client.models.retrieve(MODEL).id, MODEL)

    def test_completion(self) -> None:
        reply = self.client.completions.create(model=MODEL, prompt=COUNT, max_tokens=12, temperature=0, logprobs=2)
        choice = reply.choices[0]
        self.assertEqual((choice.text, choice.finish_reason), (COUNTED, "length"))
        assert choice.logprobs and reply.usage
        self.assertEqual(choice.logprobs.tokens, list(COUNTED))
        self.assertEqual(choice.logprobs.text_offset, list(range(12)))
        self.assertEqual(reply.usage.total_tokens, 26)

    def test_streamed_completion(self) -> None:
        # The SDK's schema has no chunk without a finish reason, although OpenAI sends them too.
        with openai.OpenAI(api_key="unused") as client:
            chunks = client.completions.create(
                model=MODEL, prompt=COUNT, max_tokens=12, stream=True, extra_body={"top_k": 1}
            )
            self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), COUNTED)

    def test_chat(self) -> None:
        reply = self.client.chat.completions.create(
            model=MODEL, messages=QUESTION, temperature=0, logprobs=True, top_logprobs=3
        )
        choice = reply.choices[0]
        self.assertEqual((choice.message.content, choice.finish_reason), (ANSWER, "stop"))
        assert choice.logprobs and choice.logprobs.content
        first = choice.logprobs.content[0]
        self.assertEqual((first.token, first.bytes, len(first.top_logprobs)), ("The", list(b"The"), 3))

    def test_streamed_chat(self) -> None:
        with self.client.chat.completions.stream(
            model=MODEL, messages=QUESTION, temperature=0, stream_options={"include_usage": True}
        ) as stream:
            reply = stream.get_final_completion()
        message = reply.choices[0].message
        self.assertEqual((message.role, message.content), ("assistant", ANSWER))
        assert reply.usage
        self.assertEqual(reply.usage.prompt_tokens, 37)

    def test_errors(self) -> None:
        with self.assertRaises(openai.BadRequestError) as bad:
            self.client.chat.completions.create(model=MODEL, messages=QUESTION, verbosity="low")
        self.assertEqual((bad.exception.param, bad.exception.code), ("verbosity", "unsupported_parameter"))
        with self.assertRaises(openai.NotFoundError) as missing:
            self.client.chat.completions.create(model="other", messages=QUESTION)
        self.assertEqual(missing.exception.code, "model_not_found")


if __name__ == "__main__":
    unittest.main()
