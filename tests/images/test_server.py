"""Images through `jumar serve` and the openai client."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from jumar.server.errors import ApiError
from jumar.server.served import MAX_QUEUED_BYTES, PromptReaders
from tests.support.images import ANSWERED, asking, data_url, noise, saved
from tests.support.mock_site import CONTENT, image_site
from tests.support.server import Server, eventually

SETTINGS = {"seed": 0, "top_k": 5, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def site():
    with image_site() as site:
        yield site


@pytest.fixture(scope="module")
def server(folder):
    flags = "--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", folder / "media"
    (folder / "media").mkdir(exist_ok=True)
    (folder / "media" / "a.png").write_bytes(CONTENT)
    env = {"no_proxy": "*", "VLLM_IMAGE_FETCH_TIMEOUT": "100"}
    with Server(folder, *flags, "--limit-mm-per-prompt.image", 3, env=env) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.heavy
def test_every_kind_of_url_gives_the_offline_answer(server, site, llm, folder):
    sizes = {"mm_processor_kwargs": {"max_pixels": 10000}}
    large = data_url(saved(noise(300, 200)))
    (expected,) = llm.chat(asking(large, data_url(CONTENT)), ANSWERED, use_tqdm=False, **sizes)
    for url in (data_url(CONTENT), f"{site.url}/to?/a", f"file://{folder}/media/a.png"):
        reply = server.chat(asking(large, url), n=2, return_token_ids=True, **SETTINGS, **sizes)
        assert reply.choices[0].token_ids == expected.outputs[0].token_ids
        assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    chunks = server.chat(asking(large, url), stream=True, **SETTINGS, **sizes)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.outputs[0].text
    counted = server.request("/tokenize", {"messages": asking(large, url), **sizes}).json()
    assert counted["tokens"] == expected.prompt_token_ids


@pytest.mark.heavy
def test_responses_and_messages_see_what_chat_sees(server):
    url, text = data_url(CONTENT), {"type": "text", "text": "What is this?"}
    parts = [{"type": "image_url", "image_url": {"url": url}}, text]
    chat = server.chat([{"role": "user", "content": parts}], **SETTINGS)
    expected = chat.choices[0].message.content

    parts = [{"type": "input_image", "image_url": url}, text]
    response = server.client.responses.create(input=[{"role": "user", "content": parts}], extra_body=SETTINGS)
    assert (response.output_text, response.usage.input_tokens) == (expected, chat.usage.prompt_tokens)

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    body = {"messages": [{"role": "user", "content": [{"type": "image", "source": source}, text]}]}
    assert server.request("/v1/messages", body | SETTINGS).json()["content"][0]["text"] == expected
    assert server.request("/v1/messages/count_tokens", body).json() == {
        "input_tokens": chat.usage.prompt_tokens
    }


@pytest.mark.heavy
def test_a_prompt_with_images_is_never_cut(server):
    messages = asking(data_url(CONTENT))
    whole = server.chat(messages, **SETTINGS)
    length = whole.usage.prompt_tokens
    assert server.chat(messages, truncate_prompt_tokens=length, **SETTINGS).choices == whole.choices
    with pytest.raises(openai.BadRequestError, match="never cut"):
        server.chat(messages, truncate_prompt_tokens=length - 1, **SETTINGS)


@pytest.mark.heavy
def test_bad_images_are_the_clients_fault(server, site, folder):
    for urls in (
        [data_url(CONTENT[:200])],
        [data_url(CONTENT)] * 4,
        [f"http://localhost:{site.server_port}/a"],
        [f"file://{folder}/media/../config.json"],
        [{"url": 1}],
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            server.chat(asking(*urls), **SETTINGS)
        assert caught.value.param == "messages"


@pytest.mark.heavy
def test_downloads_that_hang_hold_up_no_text(server, site):
    with ThreadPoolExecutor(40) as clients:
        held = [clients.submit(server.chat, asking(f"{site.url}/held"), max_tokens=1) for _ in range(40)]
        try:
            eventually(lambda: site.asked.count("/held") >= 8)
            assert server.chat(**SETTINGS).usage.completion_tokens == 8
            assert not any(reply.done() for reply in held)
        finally:
            site.released.set()
    assert all(reply.result().choices for reply in held)


def test_queued_images_are_bounded_and_text_still_passes(monkeypatch):
    def status(queued, messages):
        try:
            return asyncio.run(PromptReaders(lambda: queued).run(messages, lambda: 200))
        except ApiError as error:
            return error.status_code

    assert (status(0, asking("a")), status(MAX_QUEUED_BYTES, asking("a"))) == (200, 429)
    monkeypatch.setattr("jumar.server.served.MAX_READING", 0)
    assert (status(0, asking("a")), status(MAX_QUEUED_BYTES, asking())) == (429, 200)
