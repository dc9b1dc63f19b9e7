import pytest

from jumar.errors import ModelError
from jumar.loading.files import read_json


def test_bom_crlf_and_blank_lines_read_like_a_clean_file(tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes('\ufeff\r\n{\r\n\r\n"name": "é"\r\n}\r\n\r\n'.encode())
    assert read_json(path) == {"name": "é"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,\n"b" 2}', "not valid JSON.*line 2"),
        (b"[1]", "must hold a JSON object"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    path = tmp_path / "config.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError, match=rf"config\.json.*{message}"):
        read_json(path)
