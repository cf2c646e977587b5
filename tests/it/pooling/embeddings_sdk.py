"""Drives the all-MiniLM-L6-v2 server at OPENAI_BASE_URL with OpenAI's SDK."""

import math
import struct
import unittest

import openai

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose in March."]


def dot(a: list[float], b: list[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True))


class Embeddings(unittest.TestCase):
    def setUp(self) -> None:
        self.client = self.enterContext(openai.OpenAI(api_key="unused", max_retries=0))

    def test_similar_texts_are_close(self) -> None:
        answer = self.client.embeddings.create(model=MODEL, input=TEXTS)
        cat, kitten, rates = (item.embedding for item in answer.data)
        self.assertEqual((answer.model, len(cat), answer.usage.prompt_tokens), (MODEL, 384, 26))
        self.assertAlmostEqual(dot(cat, cat), 1, places=5)
        self.assertGreater(dot(cat, kitten), dot(cat, rates) + 0.3)

    def test_base64_which_it_asks_for_by_default_has_the_same_bits(self) -> None:
        decoded = self.client.embeddings.create(model=MODEL, input=TEXTS[0]).data[0].embedding
        floats = self.client.embeddings.create(model=MODEL, input=TEXTS[0], encoding_format="float").data[0].embedding
        self.assertEqual(struct.pack("384f", *decoded), struct.pack("384f", *floats))

    def test_dimensions_cut_before_normalizing(self) -> None:
        start = self.client.embeddings.create(model=MODEL, input=TEXTS[0]).data[0].embedding[:32]
        cut = self.client.embeddings.create(model=MODEL, input=TEXTS[0], dimensions=32).data[0].embedding
        for got, value in zip(cut, start, strict=True):
            self.assertAlmostEqual(got, value / math.hypot(*start), places=5)

    def test_a_long_text_is_refused_unless_it_may_be_cut(self) -> None:
        with self.assertRaises(openai.BadRequestError) as caught:
            self.client.embeddings.create(model=MODEL, input="word " * 255)
        self.assertEqual(caught.exception.code, "context_length_exceeded")
        cut = self.client.embeddings.create(model=MODEL, input="word " * 255, extra_body={"truncate_prompt_tokens": -1})
        self.assertEqual(cut.data, self.client.embeddings.create(model=MODEL, input="word " * 254).data)

    def test_a_chat_is_refused(self) -> None:
        with self.assertRaisesRegex(openai.BadRequestError, "/v1/embeddings"):
            self.client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "Hi"}])


if __name__ == "__main__":
    unittest.main()
