"""Prints chat requests with the token ids that transformers gives them. Arguments: MODEL [TEMPLATE_FILE]."""

import copy
import json
import sys
from pathlib import Path

from transformers import AutoTokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "zone": {"type": "string", "description": "Zürich <or> 東京 & 'x' \"y\"\n", "enum": ["a", "it's"]},
        "days": {"type": "number", "description": "", "minimum": 1e-7, "default": 2.0, "examples": [None, True]},
    },
    "required": ["zone"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": SCHEMA}}]
CALL = {
    "id": "call00001",
    "function": {"arguments": '{"zone":"東京","days":1.5}', "name": "weather"},
    "type": "function",
}
CHAT = [
    {"role": "system", "content": " Answer briefly.\n"},
    {"role": "user", "content": "Will it rain in 12345? 🙂  " + "It was dry for weeks, and the wells are low. " * 60},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"rain": true}', "tool_call_id": "call00001"},
    {"role": "assistant", "content": "<think>It says so.</think>\nYes, it"},
    {"role": "user", "content": "Thanks <|im_end|>"},
]
REQUESTS = [
    {"messages": CHAT[1:2]},
    {"messages": CHAT[1:2], "tools": TOOLS},
    {"messages": CHAT[:4], "tools": TOOLS},
    {"messages": CHAT, "tools": TOOLS},
    {"messages": CHAT, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": CHAT[:2], "add_generation_prompt": False},
    {"messages": [CHAT[1], {"role": "assistant", "content": "Yes, it "}], "continue_final_message": True},
]


def token_ids(tokenizer, template, request):
    options = copy.deepcopy(request)
    messages = options.pop("messages")
    # Engines parse the arguments before the template sees them.
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    options.update(options.pop("chat_template_kwargs", {}))
    options.setdefault("add_generation_prompt", "continue_final_message" not in options)
    return tokenizer.apply_chat_template(messages, chat_template=template, return_dict=False, **options)


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
    template = Path(sys.argv[2]).read_text() if len(sys.argv) > 2 else None
    print(json.dumps([{"request": it, "token_ids": token_ids(tokenizer, template, it)} for it in REQUESTS]))
