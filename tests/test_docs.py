"""The manual and the other pages say what the product does."""

import importlib.util
import os
import re
import runpy
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import typer

import shardtool
from shardtool_cli.main import app
from tests.support.command_line import run
from tests.support.data import UNEVEN, write_tar

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [
    *MANUAL,
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "benchmarks/README.md",
    *sorted(ROOT.glob("spec/*.md")),
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


def is_slow(page):
    commands = str(blocks(page, "sh"))
    return "torchrun" in commands or commands.count("shardtool") > 3


def grey_png(shade):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, pixels = struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, 0), zlib.compress((b"\0" + bytes([shade] * 8)) * 8)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """What the snippets take for granted: `raw`, resharded as `even`, staged in `local`."""
    folder = tmp_path_factory.mktemp("manual") / "prepared"
    first = 0
    for part, size in enumerate(UNEVEN):
        fields = {
            n: {"txt": b"sample %d" % n, "cls": b"%d" % (n % 10), "png": grey_png(n % 256)}
            for n in range(first, first + size)
        }
        members = [(f"{n:06d}.{name}", data) for n in fields for name, data in fields[n].items()]
        write_tar(folder / f"raw/part-{part}.tar", members)
        first += size
    shardtool.stage(shardtool.reshard(folder / "raw", folder / "even", world_size=1).manifest, to=folder / "local")
    return folder, folder.rename(folder.with_name("original"))


@pytest.fixture
def workspace(prepared, monkeypatch):
    """A fresh copy, at the place where the original was made."""
    folder, original = prepared
    monkeypatch.chdir(shutil.copytree(original, folder))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    yield
    shutil.rmtree(folder)


@pytest.mark.frameworks
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if is_slow(page) else [])
        for page in PAGES
        if blocks(page, "sh", "python")
    ],
)
def test_snippets_run(page, workspace):
    steps = ["import subprocess"]
    for language, code in blocks(page, "sh", "python"):
        if language == "sh":
            steps.append(f"subprocess.run(['bash', '-ec', {code!r}], check=True)")
        elif script := re.match(r"# (\w+\.py)\n", code):
            Path(script[1]).write_text(code)
        else:
            steps.append(code)
    done = subprocess.run([sys.executable, "-u", "-c", "\n".join(steps)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed = iter(done.stdout.splitlines())  # `in` consumes it, so the lines must come in the page's order.
    for _, shown in blocks(page, "text"):
        for line in shown.splitlines():
            assert line == "..." or line in printed, done.stdout + done.stderr


@each_page
def test_fragments_are_excerpts_from_the_examples(page):
    def squeezed(code):
        return "\n".join(line.strip() for line in code.splitlines() if line.strip())

    examples = [squeezed(path.read_text()) for path in ROOT.glob("examples/*.py")]
    strays = [code for _, code in blocks(page, "py") if not any(squeezed(code) in example for example in examples)]
    assert strays == []


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@each_page
def test_commands_for_clusters_use_real_flags(page):
    commands = typer.main.get_command(app).commands
    for _, code in blocks(page, "console"):
        for name, rest in re.findall(r"^\$ .*?\bshardtool (\w+)(.*)", code.replace("\\\n", ""), re.MULTILINE):
            known = {flag for parameter in commands[name].params for flag in parameter.opts}
            assert set(re.findall(r" (--?[a-z][\w-]*)", rest.partition("#")[0])) <= known


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name})" not in MANUAL[0].read_text()] == []


def test_the_pages_that_the_code_names_exist():
    files = [path for folder in ("shardtool", "cli", "examples", "fuzz") for path in ROOT.glob(f"{folder}/**/*.py")]
    named = {name for path in files for name in re.findall(r"\b(?:docs|spec)/[\w-]+\.md", path.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_manual_shows_what_inspect_really_prints(tmp_path):
    runpy.run_path(str(ROOT / "examples/demo.py"))["write_uneven_tars"](tmp_path / "raw")
    page = ROOT / "docs/commands.md"
    (shown,) = [code for _, code in blocks(page, "console") if code.startswith("$ shardtool inspect")]
    command, _, output = shown.partition("\n")
    assert run(*command.split()[2:], cwd=tmp_path, env={"PYTHONUTF8": "1"}).stdout == output
