"""The manual's code runs, its links resolve, and its generated parts are up to date."""

import re
import runpy
import shlex
import shutil
import sys
import types
from pathlib import Path

import pytest
from PIL import Image

from ffcv_bridge.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GENERATED = runpy.run_path(str(ROOT / "scripts/update_docs.py"))["GENERATED"]


def list_code(page):
    """Return a page's Python blocks and `ffcv-bridge` commands."""
    for language, block in re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", page.read_text()):
        lines = re.findall(r"(?m)^ffcv-bridge (.*)", block) if language == "sh" else [block]
        yield from ((language, each) for each in lines)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*It runs in Python")
@pytest.mark.parametrize("page", [it for it in PAGES if any(list_code(it))], ids=lambda it: it.name)
def test_the_code_runs(data, toy, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("masks.beton", "boxes.beton"):
        Path(name).symlink_to(toy / name)
    shutil.copy(toy / "classes.beton", "train.beton")
    for number, image in enumerate(data.small.images):
        (folder := Path("photos/train", "abc"[number % 3])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.jpg")
    module = types.ModuleType("script")  # The parity check finds a class's `random` by its module.
    module.__file__ = str(tmp_path / "script.py")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    names, names_before = vars(module), {*vars(module), "__builtins__"}

    runs_python = False
    for language, code in list_code(page):
        if language == "sh":
            assert main(shlex.split(code, comments=True)) == 0
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        else:
            exec(code, names)
            runs_python = True

    assert bool(names.keys() - names_before) == runs_python


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        titles = re.findall(r"(?m)^#+ (.*)", text.lower())
        assert anchor in ["", *(re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in titles)]


@pytest.mark.parametrize("name", GENERATED)
def test_what_is_generated_is_up_to_date(name):
    assert (ROOT / "docs" / name).read_text() == GENERATED[name](), "Run scripts/update_docs.py"
