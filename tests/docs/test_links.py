"""Relative links in the docs point to existing files and headings."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT, get_page_name


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchor that GitHub generates for each heading of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=get_page_name)
def test_links_resolve_to_existing_files_and_anchors(page):
    assert find_broken_links(page) == []


def test_missing_file_or_anchor_is_reported(tmp_path):
    (tmp_path / "other.md").write_text("## The `retry` table: dead-letters\n```sh\n# comment\n```\n")
    valid_links = ["#title", "other.md", "other.md#the-retry-table-dead-letters", "https://example.com/#x"]
    broken_links = ["#missing", "missing.md", "other.md#title", "other.md#comment"]
    page = tmp_path / "page.md"
    page.write_text("# Title\n" + " ".join(f"[text]({link})" for link in valid_links + broken_links))
    assert find_broken_links(page) == broken_links


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    page_names = map(get_page_name, (ROOT / "docs").glob("*.md"))
    assert [name for name in page_names if f"({name})" not in readme] == []
