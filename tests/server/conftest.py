import pytest

from jumar import LLM
from tests.support.agent import agent_server, save_agent
from tests.support.checkpoints import save_babbler
from tests.support.server import Server

TEMPLATE = "{{ greeting }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ tools or '' }}"


@pytest.fixture(scope="session")
def server(tiny_model):
    """The tiny model, with every server option at its default."""
    with Server(tiny_model) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def offline(tiny_model):
    with LLM(tiny_model) as llm:
        yield llm


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """The babbler, with every server option set."""
    folder = save_babbler(tmp_path_factory.mktemp("babbler"))
    (folder / "generation_config.json").write_text('{"top_k": 7, "max_new_tokens": 11}')
    template = folder / "other.jinja"
    template.write_text(TEMPLATE)
    flags = [
        *("--api-key", "first-key", "second-key"),
        *("--served-model-name", 'the "babbler"\\\n', "alias"),
        *("--chat-template", template, "--trust-request-chat-template"),
        *("--default-chat-template-kwargs", '{"greeting": "Hi."}'),
        *("--max-body-bytes", 10000, "--max-n", 8, "--max-num-queued-reqs", 10, "--send-timeout", 1),
    ]
    with Server(folder, *flags, key="first-key") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A scripted agent's model, with no parser flags."""
    with agent_server(save_agent(tmp_path_factory.mktemp("agent"))) as server:
        yield server
        assert "Traceback" not in server.log
