from typing import get_args

from sendbook import Outcome, Status
from sendbook.ledger.domain import events
from sendbook.ledger.domain.lifecycle import EVIDENCE_EVENT_TYPES, TRANSITIONS
from sendbook.ledger.domain.receipt import BounceCause
from sendbook.projections.queries.wait_reasons import WaitingFor
from sendbook.web.console import status_explanations
from sendbook.web.console.delivery import MAX_DISPLAYED_CHARS
from sendbook.web.console.timeline import EVENT_BADGES


def send_and_get_path(ledger, key="k", **fields):
    sent = ledger.send(**{"key": key, "channel": "email", "to": "a@example.com", "body": "Hello", **fields})
    ledger.work(drain=True)
    return f"/deliveries/{ledger.status(sent.id).id}"


def test_page_shows_five_stages_and_distinguishes_acceptance_from_delivery(ledger, admin):
    path = send_and_get_path(ledger)
    page = admin.get_page(path)
    assert page.get_text("h1") == "The provider accepted it"
    assert page.get_texts(".stages li.not-reached") == ["Receipt None"]
    ledger.receipt(id="k", kind="delivered")
    page = admin.get_page(path)
    assert page.get_text("h1") == "The provider confirmed delivery"
    assert page.get_texts(".timeline strong") == ["Intent", "Attempt", "Acceptance", "Acknowledgement", "Receipt"]


def test_every_status_wait_reason_cause_and_event_type_has_display_text():
    assert set(status_explanations.STATUS_BADGES) == set(Status)
    assert set(status_explanations._WAIT_EXPLANATIONS) == set(get_args(WaitingFor))
    causes = set(get_args(BounceCause))
    for event_type in (events.DeadLettered, events.Cancelled, events.Expired):
        causes.update(get_args(event_type.model_fields["cause"].annotation))
    assert causes <= set(status_explanations._CAUSE_EXPLANATIONS)
    event_types = set(EVIDENCE_EVENT_TYPES).union(*TRANSITIONS.values())
    assert event_types <= set(EVENT_BADGES)


def test_waiting_delivery_shows_reason_and_due_time(ledger, admin, provider):
    provider.script_outcomes("k", Outcome.rate_limited("429", retry_after=600))
    path = send_and_get_path(ledger)
    due_time = ledger.status("k").waiting_until
    summary = admin.get_page(path).get_text(".status-summary")
    assert f"Waiting to be tried again The retry is automatic. The next step is due at {due_time:%F %T}" in summary
    ledger.pause("email")
    page = admin.get_page(path)
    assert (page.get_text("h1"), page.get_texts(".timeline strong")[-1]) == ("The channel is paused", "Held now")


def test_uncertain_failure_shows_may_have_arrived_warning(admin, create_dead_letter):
    page = admin.get_page(f"/deliveries/{create_dead_letter('a', Outcome.uncertain('timeout'))}")
    assert "It may have arrived all the same." in page.get_text()
    assert "Acceptance Unknown" in page.get_texts(".stages li")


def test_stages_of_new_copy_ignore_earlier_receipt(ledger, admin):
    path = send_and_get_path(ledger)
    ledger.receipt(id="k", kind="delivered")
    page = admin.submit_form(admin.get_page(path), "Send a new copy", new_copy="on")
    assert page.notice == "Queued again as a new copy."
    assert page.get_texts(".stages li.not-reached strong") == ["Attempt", "Acceptance", "Acknowledgement", "Receipt"]


def test_resubmitted_retry_form_sends_one_copy(ledger, admin, provider):
    page = admin.get_page(send_and_get_path(ledger))
    for _ in range(2):
        result_page = admin.submit_form(page, "Send a new copy", new_copy="on")
        ledger.work(drain=True)
    assert provider.keys == ["k", "k"] and "already made" in result_page.notice


def test_cancel_records_actor_and_reason(ledger, admin):
    page = admin.get_page(send_and_get_path(ledger, send_at="2027-02-01T00:00:00Z"))
    page = admin.submit_form(page, "Cancel this delivery", reason="Order refunded")
    assert page.notice == "Cancelled. It will not be sent."
    assert page.get_texts(".timeline p")[-1] == 'Cancelled by key-1. Reason: "Order refunded"'


def test_cancel_after_acceptance_reports_too_late(ledger, admin, clock):
    page = admin.get_page(send_and_get_path(ledger, send_at="2027-01-01T10:00:00Z"))
    clock.advance("1h")
    ledger.work(drain=True)
    assert admin.submit_form(page, "Cancel this delivery").notice.startswith("Too late")


def test_bounced_delivery_rejects_retry_unless_address_is_corrected(ledger, admin, provider):
    path = send_and_get_path(ledger)
    ledger.receipt(id="k", kind="bounced", cause="invalid-address")
    page = admin.get_page(path)
    assert "Receipt Bounced" in page.get_texts(".stages li") and "This address is suppressed." in page.get_text()
    error_page = admin.submit_form(page, "Retry this delivery")
    assert error_page.status == 409 and "Lift that first, or correct the address" in error_page.get_text()
    admin.submit_form(page, "Retry this delivery", to="right@example.com")
    ledger.work(drain=True)
    assert provider.messages[-1].to == "right@example.com"


def test_long_message_is_truncated_with_omitted_count(ledger, admin):
    page = admin.get_page(send_and_get_path(ledger, body="x" * (MAX_DISPLAYED_CHARS + 1200)))
    assert page.get_text("pre[dir]").endswith("x … and 1,200 more characters")


def test_erased_delivery_shows_timeline_without_content_or_forms(ledger, admin):
    path = send_and_get_path(ledger)
    ledger.erase("a@example.com")
    page = admin.get_page(path)
    assert page.get_texts(".timeline strong")[-1] == "Erasure" and page.button_labels == []
    assert "a@example.com" not in page.source and "Hello" not in page.source


def test_page_lists_only_applicable_suppressions(ledger, admin):
    path = send_and_get_path(ledger, tenant="shop", category="orders")
    ledger.suppress("a@example.com", tenant="shop", category="news")
    ledger.suppress("a@example.com", tenant="market")
    assert admin.get_page(path).get_texts(".notice") == []
    ledger.suppress("a@example.com", all_tenants=True)
    [notice] = admin.get_page(path).get_texts(".notice")
    assert "stops all messages of every tenant" in notice


def test_stages_ignore_late_bounce_of_earlier_generation(ledger, admin):
    path = send_and_get_path(ledger)
    ledger.retry("k", new_copy=True)
    ledger.work(drain=True)
    ledger.receipt(id=ledger.status("k").id + "-1", kind="bounced", cause="undeliverable")
    page = admin.get_page(path)
    assert page.get_texts(".timeline strong")[-1] == "Receipt"
    assert page.get_texts(".stages li.not-reached") == ["Receipt None"]


def test_explanation_names_the_cause_and_the_party_at_fault(admin, create_dead_letter):
    page = admin.get_page(f"/deliveries/{create_dead_letter('full', Outcome.mailbox_full('5.2.2'))}")
    assert page.get_text("h1") == "The recipient's mailbox is full"
    assert "concerns this recipient only" in page.get_text(".status-summary")
    page = admin.get_page(
        f"/deliveries/{create_dead_letter('hook', Outcome.channel_fault('404', party='destination'))}"
    )
    assert "at the receiver's URL" in page.get_text(".status-summary") and "credentials" not in page.get_text()


def test_restored_delivery_is_explained_without_an_attempt_that_never_happened(ledger, admin):
    ledger.send(key="k", channel="once", body="Hello")
    ledger.mark_restored()
    ledger.resume("*")
    ledger.work(drain=True)
    page = admin.get_page(f"/deliveries/{ledger.status('k').id}")
    assert page.get_text("h1") == "It may have been sent before this ledger was restored"
    assert "The ledger that this one is a copy of may have sent it." in page.get_text()


def test_ended_fallback_target_names_the_one_that_took_the_message_and_offers_a_new_copy(ledger, admin, provider):
    provider.script_outcomes("k", Outcome.invalid_address("gone"))
    targets = [{"channel": "email", "to": to} for to in ("old@example.com", "new@example.com")]
    ledger.send(key="k", targets=targets, body="Hello", fallback=True)
    ledger.work(drain=True)
    page = admin.get_page(f"/deliveries/{ledger.deliveries('k')[0].id}")
    assert "Another target took the message: new@example.com by email." in page.get_text()
    result = admin.submit_form(page, "Send a new copy", to="other@example.com", new_copy="on")
    assert result.notice.startswith("Queued again")
