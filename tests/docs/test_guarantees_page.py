"""The evidence that docs/guarantees.md cites exists."""

import re

from tests.docs.pages import ROOT, read_page
from tests.simulation.test_planted_bugs import PLANTED_BUGS

GUARANTEES = read_page("guarantees.md")


def test_every_named_test_exists():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    test_names = re.findall(r"`(test_\w+)`", GUARANTEES)
    assert test_names
    assert [name for name in test_names if f"def {name}(" not in sources] == []


def test_every_guarantee_and_contract_rule_names_a_test():
    guarantees = re.findall(r"(?ms)^## \d+\..*?(?=^## )", GUARANTEES)
    assert len(guarantees) == 10
    [contract] = re.findall(r"(?ms)^## Delivery contract.*?(?=^## )", GUARANTEES)
    for section in (*guarantees, contract):
        test_cells = re.findall(r"(?m)^\| (?!Scenario |Rule ).* \| (.*) \|$", section)
        assert test_cells
        assert [cell for cell in test_cells if not re.fullmatch(r"`test_\w+`", cell)] == []


def test_planted_bug_count_matches_simulation():
    assert f"Each of {len(PLANTED_BUGS)} planted bugs" in GUARANTEES
