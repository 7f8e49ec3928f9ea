"""Every code block of the manual is run, or found in its source, as Docs/reader.py says."""

import json
import re

import pytest

import kvq
from Docs.manual import PAGES, Page
from Docs.reader import Reader
from kvq.paths import ROOT

FOLLOWED_ELSEWHERE = {
    "Hosts/test_pages.py": [
        "calibration",
        "iree",
        "iree-models",
        "models",
        "pytorch",
        "torch-mlir",
        "transformers",
    ],
    "Embedding/test_outside_compiler.py": ["embedding"],
}


@pytest.mark.parametrize("page", sorted(set(PAGES).difference(*FOLLOWED_ELSEWHERE.values())))
def test_a_reader_can_follow(page, monkeypatch, tmp_path):
    Reader(monkeypatch, tmp_path).follow(page)


@pytest.mark.parametrize(("test", "pages"), FOLLOWED_ELSEWHERE.items())
def test_the_other_pages_are_followed_elsewhere(test, pages):
    followed = re.findall(r'\.follow\("(.*?)"\)', (ROOT / "test" / test).read_text())
    assert sorted(followed) == pages


@pytest.mark.parametrize("page", PAGES)
def test_all_code_is_in_plain_fences(page):
    assert PAGES[page].stray_code() == []


def test_each_public_op_has_an_example():
    ops = re.findall(r"^#+ `(kvq\.\w+)`", PAGES["ops"].prose, re.M)
    examples = "".join(block.text for block in PAGES["ops"].blocks("mlir"))
    assert "kvq.paged_attention" in ops
    assert [op for op in ops if f" {op} " not in examples] == []


def test_the_entry_has_the_tensors_that_the_page_names(tmp_path):
    page = PAGES["compiling"]
    (program,) = page.blocks("mlir")
    folder = kvq.compile(program.text, "cpu", cache=tmp_path)
    (entry,) = json.loads((folder / "manifest.json").read_text())["entries"]
    named = re.findall(r"`(\w+)`", re.search(r"This one has ([^:]*):", page.prose)[1])
    assert [tensor["name"] for tensor in entry["tensors"]] == named


ROTTEN = {
    "a failing command": "```sh\nkvq-compile --chip gfx000 | cat\n```",
    "failing Python": "```python\nassert False\n```",
    "bad IR": "```mlir\n#kvq.uniform<bits = 9>\n```",
    "bad C": "```c\nint main(void) { return 1; }\n```",
    "an unknown language": "```cpp\nint x;\n```",
    "a command as text": "```text\nkvq-opt --help\n```",
    "a stale excerpt": "```text from=LICENSE\nApache License ... Version 9\n```",
    "an excerpt out of order": "```sh\necho a b\n```\n```text from=output\nb ... a\n```",
    "an unknown flag of an unrun command": "```sh\nscripts/build --fast\n```",
    "an unknown path of an unrun command": "```sh\nscripts/test test/Nothing\n```",
}


@pytest.mark.parametrize("fault", ROTTEN)
def test_the_reader_notices(fault, monkeypatch, tmp_path):
    (tmp_path / "page.md").write_text(ROTTEN[fault])
    monkeypatch.setitem(PAGES, "rotten", Page(tmp_path / "page.md"))
    reader = Reader(monkeypatch, tmp_path)
    with pytest.raises(AssertionError, match=r"^$|page\.md:\d"):
        reader.follow("rotten")
