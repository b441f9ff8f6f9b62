"""A page's `python` blocks make one script. A block that needs a bucket, a hub or a cluster says `no-run`.

Those that say `bigframes` make a script of their own.
"""

import re

import pytest

from tests.bigframes_layer import run_with_bigframes
from tests.processes import ROOT, run

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
BLOCK = re.compile(r"^```(.*?)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, kind):
    return [code for found, code in BLOCK.findall(page.read_text()) if found == kind]


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
@pytest.mark.slow
def test_the_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    run("example.py", cwd=tmp_path)


@pytest.mark.slow
def test_the_examples_for_bigframes_run(tmp_path):
    code = [block for page in PAGES for block in blocks(page, "python bigframes")]
    assert code
    run_with_bigframes("-c", "\n".join(code), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_other_examples_compile_and_the_links_lead_somewhere(page):
    for code in blocks(page, "python no-run"):
        compile(code, page.name, "exec")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in prose(PAGES[0])] == []
