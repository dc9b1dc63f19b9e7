import json
import subprocess
import sys

import pytest

from jumar import ConfigError, JumarError
from jumar.cli.main import main
from jumar.cli.serve import read_chat_template
from jumar.config.environment import call_deadline
from jumar.config.server import ServerOptions

TEMPLATE = "{% for m in messages %}\n« {{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize(
    "wrong",
    [
        {"port": 65536},
        {"host": ""},
        *({"api_key": empty} for empty in ("", [], [""], ["a", " "])),
        {"served_model_name": [""]},
    ],
)
def test_a_wrong_option_is_refused_by_name(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        ServerOptions(**wrong)


def test_the_flag_replaces_the_key_in_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "exported")
    assert ServerOptions().api_key == ["exported"]
    assert ServerOptions(api_key="typed").api_key == ["typed"]
    assert "exported" not in repr(ServerOptions())
    monkeypatch.delenv("VLLM_API_KEY")
    assert ServerOptions().api_key is None


@pytest.mark.parametrize("empty", ["", " \n"])
def test_an_empty_key_stops_the_start_wherever_it_comes_from(monkeypatch, capsys, tmp_path, empty):
    def refusal(*flags):
        with pytest.raises(SystemExit, match=r"[12]"):
            sys.exit(main(["serve", str(tmp_path), "--port", "0", *flags]))
        return capsys.readouterr().err

    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setenv("VLLM_API_KEY", empty)
    assert "VLLM_API_KEY is empty" in refusal()
    assert ServerOptions(api_key="typed").api_key == ["typed"]
    monkeypatch.setenv("VLLM_API_KEY", "exported")
    assert "key is empty" in refusal("--api-key", empty)
    for value in (empty, [empty], []):
        (config := tmp_path / "launch.yaml").write_text(json.dumps({"api-key": value}))
        assert "key is empty" in refusal("--config", str(config))


def test_the_rpc_timeout_is_in_milliseconds(monkeypatch):
    monkeypatch.setenv("VLLM_RPC_TIMEOUT", "2500")
    assert call_deadline() == 2.5
    monkeypatch.setenv("VLLM_RPC_TIMEOUT", "soon")
    with pytest.raises(ConfigError, match="milliseconds"):
        call_deadline()


def test_a_template_is_text_or_a_file_as_any_editor_saves_it(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_chat_template(str(path)) == read_chat_template(TEMPLATE) == TEMPLATE
    assert read_chat_template(TEMPLATE * 200) == TEMPLATE * 200  # too long to be a file's name


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("absent.jinja", None, "neither a file nor Jinja"),
        ("empty.jinja", b"", "never reads `messages`"),
        ("cut.jinja", TEMPLATE[:-5].encode(), "not valid Jinja, at line 3"),
        ("wide.jinja", TEMPLATE.encode("utf-16"), "UTF-8"),
        ("chat_template.json", b'{"chat_template": "{{ messages }}"}', "is JSON"),
    ],
)
def test_a_wrong_template_file_is_refused(tmp_path, name, content, complaint):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(JumarError, match=complaint):
        read_chat_template(str(tmp_path / name))


def test_reading_the_command_line_imports_no_web_stack():
    code = "import sys; from jumar.cli.main import parse; parse(['serve', 'model']); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"torch", "fastapi", "starlette", "pydantic", "uvicorn", "prometheus_client"}
