"""Agent frameworks and SDKs at their defaults. Only the environment tells them where the server is."""

import asyncio
import json
import sys
import unittest
from typing import Any, Literal

import agents
import anthropic
import openai
import pydantic
import pydantic_ai

MODEL = "smol"
QUESTION = "Weather in Rome?"
ANSWER = "Rome is windy."
CAPITAL = "The capital of France is Paris. Which city is it?"

cities_asked: list[str] = []


def weather(city: str) -> str:
    """Gives a city's weather."""
    cities_asked.append(city)
    return "windy"


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


def stay_on_loopback(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise PermissionError(f"a client tried to reach {arguments[0]}")


def user(content: Any) -> Any:
    return {"role": "user", "content": content}


class Client:
    """What each client has to do, streamed and not."""

    async def tool_loop(self, stream: bool) -> str | None:
        raise NotImplementedError

    async def structured(self, stream: bool) -> Capital | None:
        raise NotImplementedError


class OpenAIChat(Client):
    async def answer(self, stream: bool, **request: Any) -> Any:
        with openai.OpenAI() as client:
            if not stream:
                return client.chat.completions.parse(model=MODEL, **request).choices[0].message
            with client.chat.completions.stream(model=MODEL, **request) as events:
                return events.get_final_completion().choices[0].message

    async def tool_loop(self, stream: bool) -> str | None:
        tools = [openai.pydantic_function_tool(Capital, name="weather", description=weather.__doc__)]
        messages = [user(QUESTION)]
        messages.append(reply := await self.answer(stream, messages=messages, tools=tools))
        for call in reply.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return (await self.answer(stream, messages=messages, tools=tools)).content

    async def structured(self, stream: bool) -> Capital | None:
        return (await self.answer(stream, messages=[user(CAPITAL)], response_format=Capital)).parsed


class Anthropic(Client):
    async def tool_loop(self, stream: bool) -> str | None:
        request: Any = {"messages": [user(QUESTION)], "tools": [anthropic.beta_tool(weather)], "stream": stream}
        with anthropic.Anthropic() as client:
            (block,) = client.beta.messages.tool_runner(model=MODEL, max_tokens=4096, **request).until_done().content
        return block.text

    async def structured(self, stream: bool) -> Capital | None:
        request: Any = {"model": MODEL, "max_tokens": 4096, "messages": [user(CAPITAL)], "output_format": Capital}
        with anthropic.Anthropic() as client:
            if not stream:
                return client.messages.parse(**request).parsed_output
            with client.messages.stream(**request) as events:
                return events.get_final_message().parsed_output


class OpenAIAgents(Client):
    async def run(self, stream: bool, prompt: str, **settings: Any) -> Any:
        agent = agents.Agent(name="Assistant", model=MODEL, **settings)
        if not stream:
            return (await agents.Runner.run(agent, prompt)).final_output
        result = agents.Runner.run_streamed(agent, prompt)
        async for _ in result.stream_events():
            pass
        return result.final_output

    async def tool_loop(self, stream: bool) -> str | None:
        return await self.run(stream, QUESTION, tools=[agents.function_tool(weather)])

    async def structured(self, stream: bool) -> Capital | None:
        return await self.run(stream, CAPITAL, output_type=Capital)


class PydanticAI(Client):
    def __init__(self, provider: str) -> None:
        self.model = f"{provider}:{MODEL}"

    async def run(self, stream: bool, prompt: str, **settings: Any) -> Any:
        async with pydantic_ai.Agent(self.model, **settings) as agent:
            if not stream:
                return (await agent.run(prompt)).output
            async with agent.run_stream(prompt) as result:
                return await result.get_output()

    async def tool_loop(self, stream: bool) -> str | None:
        return await self.run(stream, QUESTION, tools=[weather])

    async def structured(self, stream: bool) -> Capital | None:
        return await self.run(stream, CAPITAL, output_type=Capital)


CLIENTS = {
    "openai": OpenAIChat(),
    "anthropic": Anthropic(),
    "openai-agents": OpenAIAgents(),
    "pydantic-ai, Responses": PydanticAI("openai"),
    "pydantic-ai, Messages": PydanticAI("anthropic"),
}
CASES = [(f"{name}, {stream=}", client, stream) for name, client in CLIENTS.items() for stream in (False, True)]


class Defaults(unittest.TestCase):
    # The Agents SDK keeps one HTTP client, which is tied to its event loop.
    loop = asyncio.Runner()

    def test_a_tool_loop(self) -> None:
        for name, client, stream in CASES:
            with self.subTest(name):
                cities_asked.clear()
                self.assertEqual((self.loop.run(client.tool_loop(stream)), cities_asked), (ANSWER, ["Rome"]))

    def test_a_structured_answer(self) -> None:
        for name, client, stream in CASES:
            with self.subTest(name):
                self.assertEqual(self.loop.run(client.structured(stream)), Capital(city="Paris"))


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    unittest.main()
