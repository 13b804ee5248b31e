"""Reading the README and the pages under docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


def read_page(name):
    """Return the text of the page at `name`, which is relative to docs/."""
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def read_section(name, heading):
    """Return the text of the page `name` from `heading` to the next heading of any level."""
    match = re.search(rf"(?ms)^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", read_page(name))
    assert match, f"{name} has no heading {heading!r}"
    return match[1]


def parse_table_rows(text):
    """Return the cells of each table row in `text` whose first cell starts with code."""
    rows = re.findall(r"(?m)^\| (`.*) \|$", text)
    return [[cell.replace(r"\|", "|") for cell in row.split(" | ")] for row in rows]
