"""A command with a mistyped tenant or channel is rejected, and does not report success."""

import pytest

from sendbook import InvalidInput
from tests.support.mails import make_mail

ANN = "ann@example.test"


@pytest.mark.parametrize("tenant", ["acmee", "Acme", "amce", "acne", "acm"])
def test_erase_rejects_mistyped_tenant_with_its_near_match(ledger, tenant):
    ledger.send(make_mail("a", to=ANN, tenant="acme"))
    for preview in (True, False):
        with pytest.raises(InvalidInput, match=f'tenant: no message has "{tenant}". Did you mean "acme"'):
            ledger.erase(ANN, tenant=tenant, preview=preview)
    assert ledger.erase(ANN, tenant="acme").deliveries == 1


def test_erase_accepts_similar_tenant_that_has_data_and_dissimilar_tenant(ledger):
    for tenant in ("acme", "acne", "shop-1"):
        ledger.send(make_mail("a", to=ANN, tenant=tenant))
    ledger.receipt(kind="bounced", to=ANN, tenant="acmes")
    assert ledger.erase(ANN, tenant="acmes").unmatched_receipts == 1
    assert [ledger.erase(ANN, tenant=tenant).deliveries for tenant in ("acne", "shop-2", "rival")] == [1, 0, 0]


@pytest.mark.parametrize("method_name", ["retry_all", "cancel_all"])
def test_bulk_command_rejects_mistyped_channel_or_tenant(ledger, open_ledger, method_name):
    ledger.send(make_mail("a", tenant="acme"))
    for run_command in (getattr(ledger, method_name), getattr(open_ledger(), method_name)):
        with pytest.raises(InvalidInput, match='Did you mean "email"'):
            run_command(channel="emial")
        with pytest.raises(InvalidInput, match='Did you mean "acme"'):
            run_command(channel="email", tenant="acmee")
        assert run_command(channel="email", tenant="acme").matched == 0
