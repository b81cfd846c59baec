import sys
from html.parser import HTMLParser

import pytest

import shardtool
from tests.inspection.pictures import picture
from tests.support.command_line import invoke
from tests.support.data import contents, make_source, write_tar


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_it_has_the_summary_the_charts_and_the_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part, size in enumerate((30, 4)):
        fields = {"jpg": picture(size=(900, 600)), "txt": b"A teal wall."}
        write_tar(tmp_path / f"raw/{part}.tar", [(f"{part}-{n}.{k}", fields[k]) for n in range(size) for k in fields])
    screen = invoke("inspect", "raw", "--world-size", 2, "--html", "page.html").stdout
    page = Page(tmp_path / "page.html")
    assert "Wrote the page" in screen and "teal" not in screen
    assert (len(page.all("svg")), len(page.all("img"))) == (2, 24)
    assert all(each["src"].startswith("data:image/jpeg;") and len(each["src"]) < 4000 for each in page.all("img"))
    for text in ("DDP would hang after step 4", "JPEG image, 900x600", "A teal wall.", "shardtool reshard raw"):
        assert text in page.text


def test_without_pillow_small_images_are_shown_as_they_are(tmp_path, monkeypatch):
    write_tar(tmp_path / "a.tar", [("a.png", picture("PNG")), ("b.bmp", picture("BMP", (300, 300)))])
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    shardtool.inspect(tmp_path / "a.tar", html=tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert [each["src"][:15] for each in page.all("img")] == ["data:image/png;"]
    assert "BMP image, 270.1 kB" in page.text


def test_text_stays_text_and_nothing_is_fetched(tmp_path):
    markup = '"><script>x<img src=x onerror=x>&amp;'
    svg = b'<svg xmlns="http://www.w3.org/2000/svg"><script>x</script></svg>'
    members = [(f"{markup}.{markup}", markup.encode()), ("b.svg", svg), ("c\udcff.txt", b"\x1b"), ("d.png", b"GIF89a")]
    write_tar(tmp_path / markup / f"{markup}.tar", members)
    (tmp_path / markup / f"{markup}2.tar").write_bytes(b"broken")
    result = shardtool.inspect(tmp_path / markup, html=tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert result.problems and page.text.count(markup) > 5 and "SVG image" in page.text and "\x1b" not in page.text
    assert len(page.all("svg")) == 1 and not page.all("script") and not page.all("img")
    assert not {name for _, each in page.tags for name in each} & {"src", "href", "style", "onerror"}
    assert any(each.get("content", "").startswith("default-src 'none';") for each in page.all("meta"))


def test_a_manifest_has_its_datasets_and_history(tmp_path):
    sources = make_source(tmp_path / "web", [20]), make_source(tmp_path / "code", [12], first=100)
    shardtool.plan(*sources, output=tmp_path / "a.json", nodes=1, weights="1,1")
    shardtool.plan(previous=tmp_path / "a.json", output=tmp_path / "b.json", weights="3,1")
    result = shardtool.inspect(tmp_path / "b.json", html=tmp_path / "page.html")
    text = Page(tmp_path / "page.html").text
    assert (result.html, result.shown) == (str(tmp_path / "page.html"), None)
    assert all(each in text for each in ("web75%", "weights 0.5,0.5 to 0.75,0.25", "code, part-0", "sample 100"))


def test_it_replaces_only_its_own_pages(tmp_path):
    source = make_source(tmp_path / "raw", [5], "jsonl")
    shardtool.reshard(source, tmp_path / "even", world_size=1)
    (source / "empty.jsonl").touch()
    (tmp_path / "mine.html").write_text("<!doctype html>")
    (tmp_path / "link.html").symlink_to(source / "part-0.jsonl")
    before = contents(tmp_path)
    for name in ("raw/part-0.jsonl", "even/index.json", "even/shards/shard-00000.jsonl", "mine.html", "link.html"):
        with pytest.raises(shardtool.Error, match="is not a page of `inspect`, so it is not overwritten"):
            shardtool.inspect(tmp_path / "even", html=tmp_path / name)
    for location, name in ((source, "page.html"), (source / "*.jsonl", "empty.jsonl")):
        with pytest.raises(shardtool.Error, match="lies within the source"):
            shardtool.inspect(location, html=source / name)
    assert contents(tmp_path) == before
    for count in (1, 2):
        shardtool.inspect(source, html=tmp_path / "page.html", show=count)
        assert len(Page(tmp_path / "page.html").all("figure")) == count
