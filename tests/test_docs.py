"""The manual's links, and the paths by which the manual and the source name each other, lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "megatrain_cli"
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]


def name_of(path):
    return str(path.relative_to(ROOT))


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_in(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_in(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)) if "://" not in link]


def resolves(link, folder):
    path, _, anchor = link.partition("#")
    target = folder / path
    return target.exists() and (not anchor or anchor in anchors_in(target))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_anchors_resolve(page):
    links = [page.name + link if link.startswith("#") else link for link in links_in(page)]
    assert [link for link in links if not resolves(link, page.parent)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {(index.parent / link).resolve() for link in links_in(index)}
    assert set(ROOT.glob("docs/**/*.md")) - listed == {index}


def test_pages_that_the_source_names_exist():
    patterns = ("megatrain_cli/**/*.py", "scripts/**/*.py", "tests/**/*.py", "recipes/*.yaml")
    named = [
        (name_of(file), link)
        for pattern in patterns
        for file in ROOT.glob(pattern)
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.(?:md|png|svg)(?:#[\w-]+)?", file.read_text(encoding="utf-8"))
    ]
    assert named
    assert [(file, link) for file, link in named if not resolves(link, ROOT)] == []


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_source_that_the_manual_names_exists(page):
    """A path starts at the repository or at the package. Capitals, as in `objectives/NAME.py`, mark a placeholder."""
    text = page.read_text(encoding="utf-8")
    paths = re.findall(r"`((?:[a-z_]+/)+[a-z0-9_]+\.py|(?:megatrain_cli|scripts|tests)/[a-z0-9_/-]*)`", text)
    paths += [module.replace(".", "/") + ".py" for module in re.findall(r"-m (scripts[\w.]+)", text)]
    assert [path for path in paths if not (ROOT / path).exists() and not (PACKAGE / path).exists()] == []
