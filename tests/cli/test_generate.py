import pytest

from jumar import LLM, SamplingParams
from jumar.cli.main import main

PARAMS = SamplingParams(temperature=0, max_tokens=8)
FLAGS = ["--temperature", "0", "--max-tokens", "8"]


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model) as llm:
        yield llm


def test_stdout_holds_the_answer_alone(llm, tiny_model, capsys):
    assert main(["generate", str(tiny_model), "--prompt", "hi", "--chat", *FLAGS]) == 0
    (output,) = llm.chat([{"role": "user", "content": "hi"}], PARAMS)
    assert capsys.readouterr().out == output.outputs[0].text + "\n"


def test_several_answers_get_headings(llm, tiny_model, capsys):
    assert main(["generate", str(tiny_model), "--prompt", "a", "--prompt", "b", *FLAGS]) == 0
    one, two = (output.outputs[0].text for output in llm.generate(["a", "b"], PARAMS))
    assert capsys.readouterr().out == f"--- prompt 1, answer 1\n{one}\n--- prompt 2, answer 1\n{two}\n"
