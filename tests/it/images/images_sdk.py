"""Shows pictures to the SmolVLM server at OPENAI_BASE_URL with OpenAI's SDK."""

import base64
import struct
import unittest
import zlib

import openai
from openai.types.chat import ChatCompletionMessageParam

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 256


def disc(colour: tuple[int, int, int]) -> str:
    """The data: URL of a PNG file with a disc on a transparent ground."""

    def pixel(x: int, y: int) -> bytes:
        return bytes([*colour, 255] if (x - SIDE / 2) ** 2 + (y - SIDE / 2) ** 2 < (SIDE / 3) ** 2 else [0] * 4)

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + b"".join(pixel(x, y) for x in range(SIDE)) for y in range(SIDE))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", SIDE, SIDE, 8, 6, 0, 0, 0))
    file = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def showing(url: str, text: str) -> ChatCompletionMessageParam:
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}],
    }


class Images(unittest.TestCase):
    def setUp(self) -> None:
        client = openai.OpenAI(api_key="unused", max_retries=0, _strict_response_validation=True)
        self.client = self.enterContext(client)

    def ask(self, *messages: ChatCompletionMessageParam) -> tuple[str, int, int]:
        """The answer, the tokens of the prompt, and how many of those were cached."""
        reply = self.client.chat.completions.create(model=MODEL, messages=messages, max_tokens=24, temperature=0)
        assert reply.usage and reply.usage.prompt_tokens_details
        text, cached = reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens
        print(repr(text), reply.usage.prompt_tokens, cached)
        return text or "", reply.usage.prompt_tokens, cached or 0

    def test_a_picture_is_described_and_cached_by_its_contents(self) -> None:
        red = showing(disc((255, 0, 0)), "Describe this image.")
        text, tokens, cached = self.ask(red)
        self.assertRegex(text, "(?i)red.* circle|circle.* red")
        self.assertEqual(cached, 0)

        follow_up: ChatCompletionMessageParam = {"role": "user", "content": "What color is the circle?"}
        text, _, cached = self.ask(red, {"role": "assistant", "content": text.strip()}, follow_up)
        self.assertIn("red", text.lower())
        self.assertGreater(cached, tokens - 16)

        text, _, cached = self.ask(showing(disc((0, 0, 255)), "What color is the circle?"))
        self.assertIn("blue", text.lower())
        self.assertEqual(cached, 0)


if __name__ == "__main__":
    unittest.main()
