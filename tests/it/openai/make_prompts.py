#!/usr/bin/env python3
"""Records in prompts.json what transformers renders for some chat requests, on several templates.

Needs transformers. Run it again after changing the requests below or a template.
"""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

HERE = Path(__file__).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

PROPERTIES = {
    "z": {"type": "string", "description": "a<b & 'é'", "enum": ['"\\\n', "🦀"]},
    "a": {"type": ["integer", "null"], "default": None, "maximum": 1e16, "nullable": True},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": " Finds <b>it</b> ",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["z"]},
            "example": {"z": "a<b & 'é'", "a": [1, 2]},
        },
    },
    {"function": {"name": "now"}, "type": "function"},
]
ARGUMENTS = """{"z":"a<b & 'é'","a":[1,"it's",null],"o":{"s":"}"},"t":true,"f":2.50,"n":null}"""
CALLS = [
    {"id": "a1b2c3d4e", "type": "function", "function": {"name": "look_up", "arguments": ARGUMENTS}},
    {"id": "f5g6h7i8j", "type": "function", "function": {"name": "now", "arguments": "{}"}},
]
QUESTION = {"role": "user", "content": " {{ 1 + 1 }} & 'é'?\r\n"}
REQUESTS: list[dict[str, Any]] = [
    {"messages": [QUESTION]},
    {"messages": [QUESTION], "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}},
    {
        "messages": [{"role": "developer", "content": "Be brief."}, QUESTION, {"role": "assistant", "content": "No."}],
        "add_generation_prompt": False,
    },
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            QUESTION,
            {"role": "assistant", "content": None, "reasoning_content": "\nHm.\n", "tool_calls": CALLS},
            {"role": "tool", "content": '{"found": "é"}', "tool_call_id": "a1b2c3d4e"},
            {"role": "tool", "content": "noon", "tool_call_id": "f5g6h7i8j"},
            {"role": "assistant", "content": "It is noon."},
            {"role": "user", "content": "More"},
        ],
        "tools": TOOLS,
        "chat_template_kwargs": {"controls": {"length": "short"}, "date_string": "today"},
    },
]


def for_transformers(message: dict[str, Any]) -> dict[str, Any]:
    """It expects text for content, objects for arguments, and the older name of the system role."""
    message = json.loads(json.dumps(message))
    message["role"] = message["role"].replace("developer", "system")
    message["content"] = message["content"] or ""
    for call in message.get("tool_calls", []):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


def render(model: str, template: str | None = None) -> list[str]:
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    return [
        tokenizer.apply_chat_template(
            [for_transformers(message) for message in request["messages"]],
            tools=request.get("tools"),
            chat_template=template,
            add_generation_prompt=request.get("add_generation_prompt", True),
            tokenize=False,
            **request.get("chat_template_kwargs", {}),
        ).replace(datetime.now().astimezone().strftime("%B %d, %Y"), "$DATE")
        for request in REQUESTS
    ]


def main() -> None:
    prompts = {"smol": render(SMOL), "granite": render(GRANITE)}
    prompts |= {path.name: render(SMOL, path.read_text()) for path in sorted(HERE.glob("templates/*.jinja"))}
    (HERE / "prompts.json").write_text(json.dumps({"requests": REQUESTS, "prompts": prompts}) + "\n")


if __name__ == "__main__":
    main()
