"""Drives a gateway with the official OpenAI and Anthropic clients. Usage: clients.py BASE_URL TAG"""

import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai

base_url, tag = sys.argv[1:]
http = openai.DefaultHttpxClient(trust_env=False)
client = openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0, timeout=300, http_client=http)


def chat(text, **options):
    options = {"model": "smol", "max_tokens": 12, "temperature": 0, **options}
    return client.chat.completions.create(messages=[{"role": "user", "content": text}], **options)


assert [model.id for model in client.models.list()] == ["smol"]

question = "What is the capital of France?"
answer = chat(question)
assert "Paris" in answer.choices[0].message.content, answer
assert answer._request_id

chunks = list(chat(question, stream=True, stream_options={"include_usage": True}))
pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]
assert len(pieces) > 2 and "Paris" in "".join(pieces), pieces
assert chunks[-1].usage.completion_tokens > 0

long_prompt = f"{tag}: " + " ".join(f"Train {number} leaves from platform {number % 7}." for number in range(30))
cold, warm = (chat(long_prompt, max_tokens=1).usage for _ in range(2))
assert cold.prompt_tokens_details.cached_tokens < 0.3 * cold.prompt_tokens, cold
assert warm.prompt_tokens_details.cached_tokens > 0.9 * warm.prompt_tokens, warm

# Enough different prompts at once that any policy uses both workers.
with ThreadPoolExecutor(4) as pool:
    assert all(reply.choices for reply in pool.map(lambda n: chat(f"Say {n}.", max_tokens=1), range(20)))

other = anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key="unused", max_retries=0)
message = other.messages.create(model="smol", max_tokens=12, messages=[{"role": "user", "content": question}])
assert message.content[0].text and message.usage.output_tokens > 0, message

try:
    chat(question, model="another")
except openai.NotFoundError as error:
    assert error.code == "model_not_found", error
else:
    raise AssertionError("an unknown model was served")
