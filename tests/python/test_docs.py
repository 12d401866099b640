"""The Python code in the manual runs as written, and its links and its reference are complete."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks

import shoal
import shoal.testing

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    f"{page.name}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
PROGRAMS = [
    name for name, code in SNIPPETS.items() if "__main__" in code or "destroy_process_group" in code
]
FRAGMENTS = [
    name for name in SNIPPETS if name not in PROGRAMS and name.startswith(("python", "shared"))
]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, tmp_path):
    script = tmp_path / "program.py"
    script.write_text(SNIPPETS[name])
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launcher = [] if "__main__" in SNIPPETS[name] else torchrun
    subprocess.run([sys.executable, *launcher, script], check=True, timeout=180, cwd=tmp_path)


@pytest.mark.parametrize("name", FRAGMENTS)
def test_fragment(name):
    """A snippet that is not a whole program runs in a group, after the usual imports."""
    run_ranks(2, lambda rank: exec(SNIPPETS[name], {"torch": torch, "dist": dist, "shoal": shoal}))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchors_of(path).count(anchor) == 1, f"{target}#{anchor}"


def test_readme_leads_to_every_page():
    readme = prose_of(PAGES[0])
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_reference_has_every_public_name_and_parameter():
    reference = (ROOT / "docs/python-api.md").read_text()
    public = {f"shoal.{name}": getattr(shoal, name) for name in shoal.__all__}
    public |= {
        f"shoal.testing.{name}": getattr(shoal.testing, name) for name in shoal.testing.__all__
    }
    for kind in (shoal.Stream, shoal.Event):
        methods = inspect.getmembers(kind, inspect.isfunction)
        public |= {f"{kind.__name__}.{name}": value for name, value in methods if name[0] != "_"}
    for name, value in public.items():
        entry = re.search(rf"`{re.escape(name)}(\(.*?\))?`", reference)
        assert entry, name
        if inspect.isfunction(value):
            documented = re.findall(r"[( ]\*?(\w+)", entry[1])
            assert documented == [p for p in inspect.signature(value).parameters if p != "self"]
