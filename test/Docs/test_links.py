"""The manual's links, anchors and paths lead somewhere."""

import re

import pytest

from Docs.manual import PAGES, Page
from kvq.paths import ROOT


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    path = page.path.parent / name if name else page.path
    return path.exists() and (not anchor or anchor in Page(path).anchors())


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    page = PAGES[name]
    local = [link for link in page.links() if "://" not in link]
    assert [link for link in local if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("name", PAGES)
def test_paths_in_the_prose(name):
    folders = "benchmarks|examples|include|lib|python|scripts|test|tools"
    paths = re.findall(rf"`((?:{folders})/[\w./-]+)[` ]", PAGES[name].prose)
    # This one is a folder of MLIR's.
    assert {path for path in paths if not (ROOT / path).exists()} <= {"lib/cmake/mlir"}


def test_the_readme_links_every_page():
    linked = {link.partition("#")[0] for link in PAGES["README"].links()}
    assert {f"docs/{name}.md" for name in PAGES if name != "README"} - linked == set()
