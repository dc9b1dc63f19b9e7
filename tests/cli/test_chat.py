import io
import json
import sys

import pytest

from jumar.cli.main import main
from jumar.frontend.offline import OfflineEngine
from jumar.loading.hub import ModelSource
from jumar.loading.tokenizer import load_tokenizer


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat(tiny_model, monkeypatch):
    """Runs a chat whose every answer is "~~~~"; returns the exit status and the prompts that were run."""
    (tilde,) = load_tokenizer(ModelSource(str(tiny_model))).encode("~", add_special_tokens=False)
    run = OfflineEngine.run

    def talk(stdin, *flags, interrupt_first=False):
        prompts = []

        def recording_run(engine, requests, on_delta):
            def show(delta):
                on_delta(delta)
                if interrupt_first and len(prompts) == 1:
                    raise KeyboardInterrupt

            prompts.append(requests[0].prompt.text)
            return run(engine, requests, show)

        monkeypatch.setattr(OfflineEngine, "run", recording_run)
        monkeypatch.setattr(sys, "stdin", stdin)
        forced = ["--logit-bias", json.dumps({tilde: 100}), "--max-tokens", "4"]
        return main(["chat", str(tiny_model), *forced, *flags]), prompts

    return talk


def test_piped_lines_make_one_conversation(chat, capsys):
    status, prompts = chat(io.StringIO("first\n\nsecond"), "--system-prompt", "Be brief")
    assert (status, capsys.readouterr().out) == (0, "~~~~\n~~~~\n")
    places = [prompts[1].index(part) for part in ("Be brief", "first", "~~~~", "second")]
    assert places == sorted(places)


def test_old_turns_are_forgotten_and_a_huge_message_is_skipped(chat, caplog):
    lines = [f"question {number}" for number in range(8)]
    lines.insert(7, "z" * 500)
    status, prompts = chat(io.StringIO("\n".join(lines)), "--max-model-len", "160", "--system-prompt", "Hi")
    assert (status, len(prompts)) == (0, 8)
    assert "question 0" not in prompts[-1] and "question 6" in prompts[-1] and "Hi" in prompts[-1]
    assert "forgetting" in caplog.text and "too long" in caplog.text


def test_ctrl_c_at_a_terminal_stops_only_the_answer(chat, capsys):
    status, prompts = chat(Terminal("first\nsecond\n"), interrupt_first=True)
    assert (status, capsys.readouterr().out) == (0, "> ~\n> ~~~~\n> \n")
    assert prompts[1].count("~") == 1


def test_ctrl_c_ends_a_piped_chat(chat):
    status, prompts = chat(io.StringIO("first\nsecond\n"), interrupt_first=True)
    assert (status, len(prompts)) == (130, 1)
