from sendbook import Breaker, Outcome
from sendbook.web.console.dead_letters import PREVIEW_SAMPLE_SIZE


def open_preview(client):
    return client.get_url(client.get_page("/dead-letters").find_link("once: Every allowed attempt failed"))


def list_failed_keys(ledger):
    return [delivery.key for delivery in ledger.list(status="failed")]


def test_bulk_retry_affects_only_previewed_deliveries_of_one_group(ledger, admin, create_dead_letter, clock):
    create_dead_letter("a")
    create_dead_letter("b")
    create_dead_letter("rejected", Outcome.content_rejected("400"))
    assert admin.get_page("/dead-letters").get_texts("td[data-label=Deliveries]") == ["2", "1"]
    preview = open_preview(admin)
    assert "http-503 (2)" in preview.get_text() and list_failed_keys(ledger) == ["a", "b", "rejected"]
    clock.advance("1s")
    create_dead_letter("later")
    page = admin.submit_form(preview, "Retry 2 deliveries", reason="Outage over")
    assert page.notice == "2 deliveries queued again."
    assert list_failed_keys(ledger) == ["rejected", "later"]
    assert "Retry authorized by key-1" in str(ledger.history("a")) and "Outage over" in str(ledger.history("a"))


def test_large_group_preview_reports_sample_size_and_retry_covers_whole_group(ledger, admin, provider):
    provider.default, group_size = Outcome.transient("503"), PREVIEW_SAMPLE_SIZE + 5
    ledger.send_many({"key": f"k{index}", "channel": "once", "body": "x"} for index in range(group_size))
    ledger.work(drain=True)
    preview = open_preview(admin)
    notices = [admin.submit_form(preview, f"Retry {group_size} deliveries").notice for _ in range(2)]
    assert notices == [f"{group_size} deliveries queued again.", f"{group_size} deliveries already queued again."]
    assert admin.get_url(preview.response.url).notice == "No dead letters are left in that group."


def test_bulk_discard_skips_older_delivery_that_failed_after_preview(ledger, admin, create_dead_letter):
    create_dead_letter("older")
    create_dead_letter("previewed")
    ledger.retry("older")
    preview = open_preview(admin)
    ledger.report_many((claim, Outcome.transient("http-503")) for claim in ledger.claim("once"))
    notices = [admin.submit_form(preview, "Discard 1 delivery").notice for _ in range(2)]
    assert notices == ["1 delivery discarded.", "1 delivery already discarded."]
    assert list_failed_keys(ledger) == ["older"]


def test_bulk_retry_reports_skipped_deliveries(ledger, admin, create_dead_letter):
    create_dead_letter("a")
    create_dead_letter("b")
    ledger.suppress("b@example.com")
    notice = admin.submit_form(open_preview(admin), "Retry 2 deliveries").notice
    assert notice.startswith("1 delivery queued again. 1 left unchanged: its recipient is suppressed")


def test_preview_warns_of_possible_duplicates_beyond_its_sample(admin, create_dead_letter, monkeypatch):
    monkeypatch.setattr("sendbook.web.console.dead_letters.PREVIEW_SAMPLE_SIZE", 1)
    create_dead_letter("older", Outcome.uncertain("timeout"))
    create_dead_letter("a", Outcome.uncertain("timeout"))
    assert "2 of these may have arrived." in open_preview(admin).get_text()


def test_discard_cancels_group(ledger, admin, create_dead_letter):
    create_dead_letter("a")
    page = admin.submit_form(open_preview(admin), "Discard 1 delivery")
    assert page.notice == "1 delivery discarded." and "There are no dead letters." in page.get_text()
    assert ledger.status("a").status == "cancelled"


def test_bounced_delivery_is_discarded_from_its_page(ledger, admin):
    id = ledger.send(key="a", channel="email", body="x").id
    ledger.work(drain=True)
    ledger.receipt(id=id, kind="bounced")
    admin.submit_form(admin.get_page(f"/deliveries/{id}"), "Discard this dead letter")
    assert "There are no dead letters." in admin.get_page("/dead-letters").get_text()


def test_paused_channel_sends_nothing_until_resumed(ledger, admin, provider):
    page = admin.submit_form(admin.get_page("/channels"), "Pause email", reason="Wrong template")
    assert "email was paused by key-1" in page.get_text("[aria-label=email]") and "Wrong template" in page.get_text()
    ledger.send(key="a", channel="email", body="x")
    ledger.work(drain=True)
    assert provider.keys == []
    admin.submit_form(page, "Resume email")
    ledger.work(drain=True)
    assert provider.keys == ["a"]


def test_all_channels_are_paused_and_resumed_together(ledger, admin):
    page = admin.submit_form(admin.get_page("/channels"), "Pause all channels")
    assert page.get_texts("section .badge") == ["Paused", "No worker"] * 2
    admin.submit_form(page, "Resume all channels")
    assert ledger.holds() == []


def test_open_breaker_is_shown_on_channels_page_and_overview(ledger, open_ledger, provider, admin):
    failing_ledger = open_ledger(channels={"email": provider.make_channel(breaker=Breaker(failures=2))})
    provider.default = Outcome.transient("503")
    failing_ledger.send_many({"key": key, "channel": "email", "to": key, "body": "x"} for key in "abc")
    failing_ledger.work(drain=True)
    for channel in ledger.channels:
        ledger.claim(channel)
    assert admin.get_page("/channels").get_texts("section .badge") == ["Breaker open", "Not held"]
    assert "email keeps failing" in admin.get_page("/").get_text(".alerts")


def test_suppression_is_added_and_lifted_with_exact_scope(ledger, admin):
    ledger.suppress("a@example.com", all_tenants=True)
    page = admin.get_page("/suppressions")
    page = admin.submit_form(page, "Suppress", to="b@example.com", tenant="shop", category="news")
    scopes = page.get_texts("td[data-label=Stops]")
    assert scopes == ["“news” messages of tenant shop", "all messages of every tenant"]
    for address in ("b@example.com", "a@example.com"):
        page = admin.submit_form(admin.get_page("/suppressions", to=address), "Lift the suppression")
        assert page.notice.startswith("Lifted.")
    assert list(ledger.suppressions()) == []


def test_masked_suppression_is_lifted_after_lookup_by_address(ledger, make_signed_in_client):
    ledger.suppress("a@example.com", tenant="shop", as_tenant=True)
    client = make_signed_in_client("read", "operate", tenant="shop")
    assert "Lift the suppression" not in client.get_page("/suppressions").button_labels
    client.submit_form(client.get_page("/suppressions", to="a@example.com"), "Lift the suppression")
    assert list(ledger.suppressions()) == []


def test_suppression_without_tenant_applies_to_all_tenants(ledger, admin, provider):
    admin.submit_form(admin.get_page("/suppressions"), "Suppress", to="a@example.com")
    for tenant in (None, "t"):
        ledger.send(key="k", tenant=tenant, channel="email", to="a@example.com", body="x")
    ledger.work(drain=True)
    assert [delivery.status for delivery in ledger.list()] == ["suppressed", "suppressed"]


def test_lifting_one_of_two_suppressions_reports_remaining_one(ledger, admin):
    ledger.suppress("a@example.com")
    ledger.suppress("a@example.com", category="news")
    page = admin.post_form("/suppressions/lift", to="a@example.com", category="news")
    assert "another suppression" in page.notice
