"""The official clients, while their only worker is drained. Usage: waiting.py BASE_URL WORKERS_ADMIN_URL"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai

base_url, worker_url = sys.argv[1:]
http = openai.DefaultHttpxClient(trust_env=False)
client = openai.OpenAI(base_url=base_url + "/v1", api_key="unused", max_retries=0, http_client=http)
other = anthropic.Anthropic(base_url=base_url, api_key="unused", max_retries=0)
messages = [{"role": "user", "content": "What is the capital of France?"}]


def chat():
    chunks = client.chat.completions.create(model="smol", messages=messages, max_tokens=12, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def response():
    events = client.responses.create(model="smol", input=messages[0]["content"], max_output_tokens=12, stream=True)
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def message():
    with other.messages.stream(model="smol", messages=messages, max_tokens=12) as stream:
        return stream.get_final_text()


def drain(draining):
    http.patch(worker_url, json={"draining": draining}).raise_for_status()


with ThreadPoolExecutor(3) as pool:
    drain(True)
    replies = [pool.submit(call) for call in (chat, response, message)]
    time.sleep(5)  # longer than nginx lets a connection be silent
    drain(False)
    assert all(reply.result() for reply in replies)

    drain(True)
    for reply in [pool.submit(call) for call in (chat, response, message)]:
        error = reply.exception()
        assert isinstance(error, (openai.APIError, anthropic.APIError)), repr(error)
        assert "no healthy" in str(error), repr(error)
