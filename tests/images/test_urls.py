"""Which URLs are read."""

import base64
import os

import pytest

from jumar import RequestError
from jumar.frontend.images.media import MediaReader
from tests.support.mock_site import CONTENT, image_site


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with image_site() as site:
        yield site


def read(url, domains=("127.0.0.1",), folder=None):
    return MediaReader(domains, folder and str(folder)).read(url)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode])
def test_data_urls_in_each_spelling(encode):
    assert read("DATA:image/png;base64," + encode(CONTENT).decode().rstrip("="), None) == CONTENT


def test_an_allowed_host_is_read_through_redirects(site):
    assert read(f"{site.url}/to?/to?{site.url}/a") == read(f"{site.url}/猫 1.png#top") == CONTENT
    assert site.asked[-1] == "/%E7%8C%AB%201.png"


@pytest.mark.parametrize(
    ("url", "domains"),
    [
        ("http://127.0.0.1:{}/a", None),
        ("http://localhost:{}/a", ["127.0.0.1"]),
        ("http://localhost:{}/127.0.0.1", ["host", "127.0.0.1"]),
        ("http://127.0.0.1@localhost:{}/a", ["127.0.0.1"]),
        ("http://localhost:{}\\@127.0.0.1/a", ["127.0.0.1"]),
    ],
)
def test_no_other_host_is_contacted(site, url, domains):
    with pytest.raises(RequestError, match=r"not among --allowed-media-domains|user name"):
        read(url.format(site.server_port), domains)
    assert not site.asked


def test_redirects_are_held_to_the_same_rules(site, tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(CONTENT)
    with pytest.raises(RequestError, match="is redirected to the host 'localhost'"):
        read(f"{site.url}/to?http://localhost:{site.server_port}/a")
    with pytest.raises(RequestError, match="not plain http"):
        read(f"{site.url}/to?file://{tmp_path}/a", folder=tmp_path)
    monkeypatch.setenv("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    with pytest.raises(RequestError, match="answered 302"):
        read(f"{site.url}/to?/a")
    assert "/a" not in site.asked


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "answered 404"),
        ("loop", "more than 5 times"),
        ("garbage", "fetched: BadStatusLine$"),
        ("endless", "more than 50000 bytes"),
    ],
)
def test_a_site_that_does_not_deliver(site, monkeypatch, path, message):
    monkeypatch.setattr("jumar.frontend.images.media.MAX_BYTES", 50000)
    with pytest.raises(RequestError, match=message):
        read(f"{site.url}/{path}")


@pytest.mark.parametrize("path", ["held", "slow-headers", "slow-content"])
def test_one_deadline_covers_a_download(site, monkeypatch, path):
    monkeypatch.setenv("VLLM_IMAGE_FETCH_TIMEOUT", "0.15")
    with pytest.raises(RequestError, match=r"did not arrive within 0\.15 s"):
        read(f"{site.url}/{path}")


def test_files_are_read_only_under_the_folder(tmp_path, monkeypatch):
    inside, beside = tmp_path / "media", tmp_path / "media-private"
    for folder in (inside, beside):
        folder.mkdir()
        (folder / "a b").write_bytes(CONTENT)
    (tmp_path / "alias").symlink_to(inside)
    (inside / "near").symlink_to(inside / "a b")
    (inside / "out").symlink_to(beside)
    (inside / "loop").symlink_to("loop")
    os.mkfifo(inside / "pipe")

    for path in ("media/a%20b", "media/near", "alias/../media/a b"):
        assert read(f"file://{tmp_path}/{path}", folder=tmp_path / "alias") == CONTENT
    escapes = [
        "-private/a b",
        "-private/absent",
        "/../media-private/a b",
        "/%2e%2e/media-private/a b",
        "/out/a b",
        "/loop/../out/a b",
        "/%00",
    ]
    for path in escapes:
        with pytest.raises(RequestError, match="not under --allowed-local-media-path"):
            read(f"file://{inside}{path}", folder=inside)
    monkeypatch.setattr("jumar.frontend.images.media.MAX_BYTES", 100)
    for name, message in {
        "pipe": "regular",
        "absent": "No such",
        "": "directory",
        "near": "100 bytes",
    }.items():
        with pytest.raises(RequestError, match=message):
            read(f"file://{inside}/{name}", folder=inside)
    with pytest.raises(RequestError, match="set --allowed-local-media-path"):
        read(f"file://{inside}/near")
