"""The manual and the other pages say what the product does."""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import shardtool
from shardtool_cli.main import app
from tests.support import manual
from tests.support.command_line import run

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = [README, *sorted(ROOT.glob("docs/*.md"))]
PAGES = [
    *MANUAL,
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "benchmarks/README.md",
    *sorted(ROOT.glob("spec/*.md")),
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
RECIPES = ROOT / "docs/recipes.md"
BUCKET = "my-bucket"
# What each recipe says that its reader has. The files that it puts into `bucket/` are uploaded.
RECIPE_DATA = {
    "Images": manual.photos,
    "A bucket as it is": manual.laion,
    "Inference": manual.reviews,
    "Pretraining": manual.pages,
    "Tables": manual.sales,
    "A daily threshold": manual.pets,
    "New captions": manual.pets,
    "Class balance": manual.pets,
    "A loss spike": manual.spiked_run,
    "A shared file system": lambda: manual.even("shared/even"),
    "Too little disk": lambda: manual.even("bucket/even"),
    "A laptop": manual.cluster_run,
    "Federated parties": manual.parties,
}
PAGE_DATA = {"fine-tuning.md": manual.chats}
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")


def blocks(text, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


def recipes():
    """The text of each, by its heading."""
    _, *parts = re.split(r"^## (.*)\n", RECIPES.read_text(), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def is_slow(page):
    commands = str(blocks(page.read_text(), "sh"))
    return "torchrun" in commands or commands.count("shardtool") > 3 or page.name in PAGE_DATA


def follow(text, then=""):
    """Runs the commands and the code in order, compares the output that the text shows, and returns all of it."""
    steps = ["import subprocess"]
    for language, code in blocks(text, "sh", "python"):
        if language == "sh":
            steps.append(f"subprocess.run(['bash', '-ec', {code!r}], check=True)")
        elif script := re.match(r"# (\w+\.py)\n", code):
            Path(script[1]).write_text(code)
        else:
            steps.append(code)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    program = [sys.executable, "-u", "-c", "\n".join([*steps, then])]
    done = subprocess.run(program, capture_output=True, text=True, env={**os.environ, "PATH": path})
    assert done.returncode == 0, done.stdout + done.stderr
    printed = iter(done.stdout.splitlines())  # `in` consumes it, so the lines must come in the page's order.
    for _, shown in blocks(text, "text"):
        for line in shown.splitlines():
            assert line == "..." or line in printed, f"{line!r} is not in:\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """What the snippets take for granted: `raw`, resharded as `even`, staged in `local`."""
    (folder := tmp_path_factory.mktemp("manual") / "prepared").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        manual.raw_tars()
        shardtool.stage(shardtool.reshard("raw", "even", world_size=1).manifest, to="local")
    return folder, folder.rename(folder.with_name("original"))


@pytest.fixture
def workspace(prepared, monkeypatch):
    """A fresh copy, at the place where the original was made."""
    folder, original = prepared
    monkeypatch.chdir(shutil.copytree(original, folder))
    yield
    shutil.rmtree(folder)


@pytest.fixture
def bucket(s3):
    s3.client.create_bucket(Bucket=BUCKET)
    yield f"s3://{BUCKET}"
    for key in s3.contents(f"s3://{BUCKET}"):
        s3.client.delete_object(Bucket=BUCKET, Key=key)
    s3.client.delete_bucket(Bucket=BUCKET)


@pytest.mark.frameworks
@needs_torch
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if is_slow(page) else [])
        for page in PAGES
        if blocks(page.read_text(), "sh", "python") and page not in (README, RECIPES)
    ],
)
def test_snippets_run(page, workspace):
    if page.name in PAGE_DATA:
        PAGE_DATA[page.name]()
    follow(page.read_text())


@pytest.mark.slow
@pytest.mark.frameworks
@needs_torch
def test_the_readmes_example_shares_three_epochs_between_two_ranks(workspace):
    counts = re.findall(r"This rank read (\d+) samples", follow(README.read_text()))
    assert sorted(map(int, counts)) == [3 * 501, 3 * 502]


# What a recipe promises but does not show. This code runs after the recipe's own.
RECIPE_CHECKS = {
    "A shared file system": """
import pathlib
assert sum(path.is_symlink() for path in pathlib.Path("shared/staged").rglob("*.tar")) == 32
""",
    "Too little disk": """
import pathlib
assert 0 < sum(path.stat().st_size for path in pathlib.Path("nvme").rglob("*.tar")) <= 1_000_000
""",
    "A laptop": """
cluster = [shardtool.Reader("cluster.json", local=f"disk-{r}", batch_size=8, rank=r, world_size=4) for r in range(4)]
assert keys == sorted(sample["__key__"] for rank in cluster for sample in rank.batch(0, 5))
""",
}


@pytest.mark.slow
@pytest.mark.frameworks
@needs_torch
@pytest.mark.parametrize("name", RECIPE_DATA, ids=lambda name: name.lower().replace(" ", "_"))
def test_a_recipe_runs_by_itself(name, tmp_path, monkeypatch, s3, bucket):
    monkeypatch.chdir(tmp_path)
    RECIPE_DATA[name]()
    if Path("bucket").exists():
        s3.upload("bucket", bucket)
        shutil.rmtree("bucket")
    follow(recipes()[name], then=RECIPE_CHECKS.get(name, ""))


def test_no_block_of_a_recipe_is_left_out():
    assert list(recipes()) == list(RECIPE_DATA)
    followed = [block for text in recipes().values() for block in blocks(text, "sh", "python", "text")]
    assert len(re.findall(r"```|~~~", RECIPES.read_text())) == 2 * len(followed)
    for text in recipes().values():
        commands = str(blocks(text, "sh"))
        assert "shardtool" in commands
        for script in re.findall(r"^```python\n# (\w+)\.py$", text, re.MULTILINE):
            assert f" {script}.py" in commands or f"--map {script}:" in commands, f"{script}.py is saved, but not run"


@each_page
def test_fragments_are_excerpts_from_the_examples(page):
    def squeezed(code):
        return "\n".join(line.strip() for line in code.splitlines() if line.strip())

    examples = [squeezed(path.read_text()) for path in ROOT.glob("examples/*.py")]
    strays = [
        code for _, code in blocks(page.read_text(), "py") if not any(squeezed(code) in example for example in examples)
    ]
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
    for _, code in blocks(page.read_text(), "console"):
        for name, rest in re.findall(r"^\$ .*?\bshardtool (\w+)(.*)", code.replace("\\\n", ""), re.MULTILINE):
            known = {flag for parameter in commands[name].params for flag in parameter.opts}
            assert set(re.findall(r" (--?[a-z][\w-]*)", rest.partition("#")[0])) <= known


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name})" not in README.read_text()] == []


def test_the_pages_that_the_code_names_exist():
    files = [path for folder in ("shardtool", "cli", "examples", "fuzz") for path in ROOT.glob(f"{folder}/**/*.py")]
    named = {name for path in files for name in re.findall(r"\b(?:docs|spec)/[\w-]+\.md", path.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_manual_shows_what_inspect_really_prints(tmp_path):
    runpy.run_path(str(ROOT / "examples/demo.py"))["write_uneven_tars"](tmp_path / "raw")
    page = ROOT / "docs/commands.md"
    (shown,) = [code for _, code in blocks(page.read_text(), "console") if code.startswith("$ shardtool inspect")]
    command, _, output = shown.partition("\n")
    assert run(*command.split()[2:], cwd=tmp_path, env={"PYTHONUTF8": "1"}).stdout == output
