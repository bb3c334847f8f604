"""Writes fixtures/tokenizer/prompts.json: the prompt that each engine makes of each request in requests.jsonl.

It needs the variables that .ci/tools sets, and a Python that can import vLLM and SGLang. It needs no GPU.
"""

import json
import os
from pathlib import Path

import engines

FIXTURES = Path(__file__).parent.parent / "fixtures/tokenizer"
SETUPS = [
    (engine, template, {})
    for engine in (engines.vllm, engines.vllm_rs, engines.llamacpp)
    for template in ("inline_system", "system_first")
] + [
    (engines.sglang, "inline_system", {"reasoning_parser": "qwen3"}),
    (engines.sglang, "system_first", {"reasoning_parser": "deepseek-r1"}),
    (engines.sglang, "inline_system", {"default_chat_template_kwargs": {"enable_thinking": False}}),
]


def record(engine, template, settings):
    requests = map(json.loads, (FIXTURES / "requests.jsonl").read_text().splitlines())
    with engine(os.environ["POINTSMAN_TEST_MODEL"], str(FIXTURES / f"{template}.jinja"), **settings) as prompt:
        prompts = {request["name"]: prompt(request["path"], {"model": "m", **request["body"]}) for request in requests}
    return {"engine": engine.__name__, "template": template, "page": prompt.page, "prompts": prompts}


if __name__ == "__main__":
    (FIXTURES / "prompts.json").write_text(json.dumps([record(*setup) for setup in SETUPS], indent=1) + "\n")
