import pytest

from sendbook import Outcome
from sendbook.web.console.pagination import PAGE_SIZE


@pytest.fixture
def expected_delivery(ledger, provider):
    provider.script_outcomes("order-7-shipped", Outcome.accepted("pm-123"))
    ledger.send(key="another", channel="email", to="other@example.com", body="x")
    ledger.send(key="order-7-shipped", tenant="shop", channel="email", to="buyer@example.com", ref="order-7", body="x")
    ledger.work(drain=True)
    return ledger.status("order-7-shipped")


def test_search_matches_normalized_address_ref_key_and_provider_id(admin, expected_delivery):
    for text in ("buyer@example.com", " Buyer <BUYER@example.com> ", "order-7", "order-7-shipped", "pm-123"):
        assert admin.get_page("/deliveries", q=text).delivery_ids == [expected_delivery.id], text


def test_search_by_any_id_redirects_to_delivery(admin, expected_delivery):
    id = expected_delivery.id
    for text in (id, id.upper(), expected_delivery.notification_id, f"{id}-2"):
        page = admin.get_page("/deliveries", q=text)
        assert page.response.url.path == f"/console/deliveries/{expected_delivery.id}"


def test_pagination_returns_each_match_once_newest_first_across_fields(ledger, admin):
    fields = [{"to": "same"}, {"ref": "same"}, {"to": "same", "ref": "same"}]
    ledger.send_many(
        {"key": f"k{index}", "channel": "email", "body": "x", **fields[index % 3]} for index in range(PAGE_SIZE + 5)
    )
    first = admin.get_page("/deliveries", q="same")
    second = admin.get_url(first.find_link("Older"))
    assert first.delivery_ids + second.delivery_ids == [delivery.id for delivery in ledger.list(newest_first=True)]
    assert len(first.delivery_ids) == PAGE_SIZE and "Older" not in second.get_text()


def test_search_by_notification_id_lists_its_targets(ledger, admin):
    targets = [{"channel": "email", "to": "a@example.com"}, {"channel": "once", "to": "b@example.com"}]
    ledger.send(key="k", targets=targets, body="x")
    first, second = ledger.deliveries("k")
    assert admin.get_page("/deliveries", q=first.notification_id).delivery_ids == [second.id, first.id]
    assert "b@example.com by once" in admin.get_page(f"/deliveries/{first.id}").get_text()


def test_filters_restrict_search_results(ledger, admin, create_dead_letter):
    failed_id = create_dead_letter("a")
    ledger.send(key="b", channel="email", to="a@example.com", body="x")
    assert admin.get_page("/deliveries", q="a@example.com", status="failed").delivery_ids == [failed_id]
    assert admin.get_page("/deliveries", channel="email").delivery_ids == [ledger.status("b").id]


def test_search_reports_suppressed_address_without_deliveries(ledger, admin):
    ledger.suppress("gone@example.com", source="opted-out")
    page = admin.get_page("/deliveries", q="gone@example.com")
    assert "This address is suppressed. The recipient opted out" in page.get_text()
