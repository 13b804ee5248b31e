"""The schedule table is lost, and rebuilt from the log."""

import pytest

from sendbook import Outcome
from tests.support.internals import get_store
from tests.support.mails import make_mail


@pytest.mark.parametrize("is_erased", [False, True])
def test_attempt_in_flight_blocks_its_ordering_group_after_schedule_rebuild(ledger, is_erased):
    ledger.send_many(make_mail(sequence, ordering_key="group", sequence=sequence) for sequence in (1, 2))
    [claim] = ledger.claim("email", 10)
    if is_erased:
        ledger.erase(claim.message.to)
    get_store(ledger).database.execute_write("DELETE FROM sendbook_schedule")

    ledger.rebuild("schedule")

    assert ledger.claim("email", 10) == []
    ledger.report(claim, Outcome.accepted())
    assert [claim.message.key for claim in ledger.claim("email", 10)] == ["2"]
    assert ledger.verify().ok
