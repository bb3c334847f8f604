"""Asks the engines' own code for the prompt that it makes of a request. Only llama.cpp needs a model's weights.

Each engine is a context manager. It gives `prompt(path, body)`, which is None for a request that the engine refuses.
`prompt.page` is what the engine tells of itself.
"""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from types import SimpleNamespace
from unittest import mock

import httpx
from transformers import AutoConfig, AutoTokenizer


@contextlib.contextmanager
def server(*command, log=subprocess.DEVNULL):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
    try:
        while process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if client.get("/health").is_success:
                    break
            time.sleep(0.1)
        yield client
    finally:
        process.kill()
        process.wait()


def rendered_by(client, model, page):
    tokenizer = AutoTokenizer.from_pretrained(model)

    def prompt(path, body):
        reply = client.post(f"{path}/render", json=body)
        return tokenizer.decode(reply.json()["token_ids"]) if reply.is_success else None

    prompt.page = page
    return prompt


@contextlib.contextmanager
def vllm_rs(model, template):
    program = os.environ["POINTSMAN_TEST_VLLM_RS"]
    flags = ["--served-model-name", "m", "--chat-template", template, "--tool-call-parser", "hermes"]
    with server(program, "render", model, *flags) as client:
        yield rendered_by(client, model, {"version": "0.36.0", "rust_frontend_version": "0.36.0"})


@contextlib.contextmanager
def vllm(model, template):
    """What `vllm launch render` serves."""
    from fastapi.testclient import TestClient
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.entrypoints.launchers.render import entry
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = ["--model", model, "--served-model-name", "m", "--chat-template", template]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    flags += ["--hf-overrides", '{"max_position_embeddings": 200000}']
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    # That check is for kernels, which rendering does not run.
    with mock.patch("vllm.platforms.cpu.CpuPlatform.check_and_update_config"):
        config = entry.VllmConfig(model_config=entry.AsyncEngineArgs.from_cli_args(args).create_model_config())
    app = entry.build_app(args, ("render",))
    asyncio.run(entry.init_render_app_state(config, app.state, args))
    with TestClient(app, raise_server_exceptions=False) as client:
        yield rendered_by(client, model, {"version": "0.36.0"})


@contextlib.contextmanager
def sglang(model, template, **settings):
    """SGLang's front end, with a mock for its scheduler. `settings` are its flags."""
    from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
    from sglang.srt.entrypoints.openai import protocol, serving_chat, serving_responses
    from sglang.srt.parser.template_manager import TemplateManager

    tokenizer, templates = AutoTokenizer.from_pretrained(model), TemplateManager()
    manager = mock.MagicMock(tokenizer=tokenizer, config_value=settings.get, mm_processor=None, processor=None)
    manager.model_config = mock.MagicMock(hf_config=AutoConfig.from_pretrained(model), is_multimodal=False)
    templates.load_chat_template(manager, template, model)
    serving = SimpleNamespace(default_chat_template_kwargs=settings.get("default_chat_template_kwargs"))
    with (
        mock.patch.object(serving_chat, "get_serving", lambda: serving),
        mock.patch.object(serving_chat, "ChatDocSplitter"),
        mock.patch.multiple(serving_responses, get_serving=mock.DEFAULT, get_disagg=mock.DEFAULT),
    ):
        front = serving_responses.OpenAIServingResponses(manager, templates)

    def processed(path, body):
        if path == "/v1/responses":
            return asyncio.run(front._make_request(protocol.ResponsesRequest(**body), None, tokenizer))[-1]
        if path == "/v1/messages":
            request = AnthropicServing(front)._convert_to_chat_completion_request(AnthropicMessagesRequest(**body))
        else:
            request = protocol.ChatCompletionRequest(**body)
        front._prepare_reasoning_effort(request)
        return front._process_messages(request, False)

    def prompt(path, body):
        with contextlib.suppress(ValueError):
            return tokenizer.decode(processed(path, json.loads(json.dumps(body))).prompt_ids)

    prompt.page = {"version": "1.0.1", "supports_inline_system": front.supports_inline_system, **settings}
    yield prompt


@contextlib.contextmanager
def llamacpp(model, template):
    """Its log has the chat that it made of a request, and /apply-template gives the prompt of that."""
    command = [os.environ["POINTSMAN_TEST_LLAMA_SERVER"], "-m", os.environ["POINTSMAN_TEST_GGUF"], "--offline"]
    command += ["-v", "-t", "1", "-c", "256", "-np", "1", "--chat-template-file", template]
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "a") as out, server(*command, log=out) as client:

        def prompt(path, body):
            if path != "/v1/chat/completions":
                log.seek(0, os.SEEK_END)
                # The model does not run for a count, or for a format that is refused after the conversion.
                client.post(
                    path.replace("messages", "messages/count_tokens"), json={**body, "response_format": {"type": "?"}}
                )
                time.sleep(0.02)
                found = re.search(r"converted request: (.*)", log.read())
                if not found:
                    return None
                body = {**json.loads(found[1]), "response_format": None}
            return client.post("/apply-template", json=body).json().get("prompt")

        props = client.get("/props").json()
        prompt.page = {"default_generation_settings": {"n_ctx": 100_000}, "total_slots": 1}
        prompt.page["chat_template_caps"] = props["chat_template_caps"]
        yield prompt
