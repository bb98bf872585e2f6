"""The links, anchors and paths in the docs exist, as do the pages that the code names."""

import re

import pytest

from tests.support.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FOLDERS = ("benchmarks", "configs", "docs", "helm", "orchestrator", "protos", "tests", "transfer", "workers")
PATH = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./*-]*")
MODULE = re.compile(r"python -m (?!sglang)([\w.]+)")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_and_anchors_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


@each_page
def test_named_paths_and_modules_exist(page):
    text = page.read_text()
    paths = [path.rstrip("./") for path in PATH.findall(text)]
    modules = [module.replace(".", "/") for module in MODULE.findall(text)]
    paths += [f"{module}/__main__.py" if (ROOT / module).is_dir() else f"{module}.py" for module in modules]
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {ROOT / link.partition("#")[0] for link in links(readme)} == {readme}


def test_pages_that_the_code_names_exist():
    files = [ROOT / "Makefile", ROOT / "Dockerfile", ROOT / "pyproject.toml"]
    files += [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file()]
    named = {
        (link, str(path.relative_to(ROOT)))
        for path in files
        if path.suffix != ".pyc"
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
    }
    assert named
    assert {(link, path) for link, path in named if not leads_somewhere(link, ROOT / "README.md")} == set()
