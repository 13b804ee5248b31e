"""A suppression covers what its evidence or its request names, and a lift removes no more than it names."""

import pickle

import pytest

from sendbook import Channel, InvalidInput, Outcome
from sendbook import events as ev
from sendbook.channels import Webhook
from sendbook.commands.suppress import load_recipient
from sendbook.commands.unit_of_work import run_command
from sendbook.testing import SinkReply
from tests.support.internals import get_store
from tests.support.mails import claim_and_report, make_mail, send_and_drain
from tests.support.suppressions import ANN, CHANNELS, find_blocked_channels, send_accepted

HARD_BOUNCE = {"kind": "bounced", "cause": "invalid-address"}
COMPLAINT = {"kind": "complained"}
OPT_OUT = {"kind": "opted-out"}


@pytest.fixture
def ledger(open_ledger):
    return open_ledger(channels=CHANNELS)


def append_format_1_event(ledger, event):
    run_command(get_store(ledger), lambda work: work.append_event(load_recipient(work, ANN), event))


@pytest.mark.parametrize(
    ("channel", "receipt", "expected"),
    [
        ("email", COMPLAINT, {"email", "bulk"}),
        ("sms", HARD_BOUNCE, {"sms", "sms-eu", "codes"}),
        ("chat", COMPLAINT, {"chat"}),
        ("chat", HARD_BOUNCE, {"chat"}),
        ("crm", HARD_BOUNCE, set()),
        ("email", OPT_OUT, {"email"}),
        ("sms", OPT_OUT, {"sms", "sms-eu"}),
    ],
)
def test_bounce_or_complaint_covers_its_medium_and_opt_out_its_channel_group(ledger, channel, receipt, expected):
    send_accepted(ledger, "a", channel, tenant="acme")
    assert ledger.receipt(id="a", tenant="acme", **receipt).suppresses == bool(expected)
    assert find_blocked_channels(ledger, tenant="acme") == expected
    assert find_blocked_channels(ledger, tenant="rival") == set()


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [(Outcome.invalid_address("unknown"), {"sms", "sms-eu", "codes"}), (Outcome.opted_out("stop"), {"sms", "sms-eu"})],
)
def test_outcome_has_same_scope_as_receipt(ledger, outcome, expected):
    ledger.send(make_mail("a", channel="sms", to=ANN))
    claim_and_report(ledger, outcome, "sms")
    assert find_blocked_channels(ledger) == expected


def test_medium_comes_from_policy_if_intent_has_none(open_ledger, ledger):
    send_accepted(open_ledger(channels={"email": Channel()}), "a", "email")
    ledger.receipt(id="a", **HARD_BOUNCE)
    assert find_blocked_channels(ledger) == {"email", "bulk"}


def test_group_applies_if_only_the_recording_or_only_the_sending_process_knows_it(open_ledger, ledger):
    open_ledger().receipt(channel="sms", to=ANN, tenant="a", **OPT_OUT)
    ledger.receipt(channel="sms", to=ANN, tenant="b", **OPT_OUT)
    assert find_blocked_channels(ledger, tenant="a") == {"sms", "sms-eu"}
    assert find_blocked_channels(open_ledger(channels={"sms-eu": CHANNELS["sms-eu"]}), tenant="b") == {"sms-eu"}


@pytest.mark.parametrize(("channel", "expected"), [("bulk", {"bulk"}), (None, set(CHANNELS))])
def test_unmatched_opt_out_covers_its_channel_or_all_if_it_names_none(ledger, channel, expected):
    assert ledger.receipt(channel=channel, to=ANN, **OPT_OUT) == ("unmatched", None, True)
    assert find_blocked_channels(ledger, tenant="acme", category="security") == expected


@pytest.mark.parametrize("kind", ["opted-out", "opted-in"])
def test_opt_out_or_opt_in_on_unknown_channel_is_rejected_with_its_near_match(ledger, kind):
    receipt = {"kind": kind, "channel": "emial", "to": ANN}
    with pytest.raises(InvalidInput, match=r'unknown channel "emial"\. Did you mean "email"'):
        ledger.receipt(receipt)
    results = ledger.receipts([receipt, {"kind": "opted-out", "channel": "chat", "to": ANN}])
    assert [result.suppresses for result in results] == [False, True]
    assert [stored.kind for stored in ledger.unmatched_receipts()] == ["unreadable", "opted-out"]


@pytest.mark.parametrize("channels", [{}, {"other": Channel()}])
def test_opt_out_applies_to_channel_that_only_another_process_has_configured(open_ledger, ledger, channels):
    if channels:
        send_accepted(ledger, "a", "chat")
    open_ledger(channels=channels).receipt(kind="opted-out", channel="chat", to=ANN)
    assert find_blocked_channels(ledger) == {"chat"}


def test_unmatched_opt_out_narrows_when_it_is_matched(ledger):
    ledger.receipt(provider_id="p-1", to=ANN, **OPT_OUT)
    ledger.send(make_mail("a", channel="bulk", to="alias@example.com", tenant="acme", category="news"))
    claim_and_report(ledger, Outcome.accepted("p-1"), "bulk")
    for to in (ANN, "alias@example.com"):
        assert [(s.tenant, s.category, s.channel) for s in ledger.suppressions(to)] == [("acme", "news", "bulk")]


@pytest.mark.parametrize("other_event", ["stop", "lift"])
def test_narrowing_keeps_other_opt_out_and_does_not_undo_lift(ledger, other_event):
    ledger.send(make_mail("a", channel="bulk", to=ANN, tenant="acme", category="news"))
    [claim] = ledger.claim("bulk")
    ledger.receipt(channel="bulk", provider_id="p-1", to=ANN, **OPT_OUT)
    if other_event == "stop":
        ledger.receipt(channel="bulk", to=ANN, **OPT_OUT)
    else:
        assert ledger.unsuppress(ANN) == "lifted"
    ledger.report(claim, Outcome.accepted("p-1"))
    assert not any(receipt.provider_id for receipt in ledger.unmatched_receipts())
    expected = [("acme", "news"), (None, None)] if other_event == "stop" else []
    assert [(s.tenant, s.category) for s in ledger.suppressions()] == expected


def test_410_stops_every_category_to_that_url_for_its_tenant(open_ledger, sink):
    ledger = open_ledger(channels={"email": Webhook(allow_networks=["127.0.0.1/32"])})
    sink.script(SinkReply(410))
    for key, tenant in (("gone", "acme"), ("other-category", "acme"), ("other-tenant", "rival")):
        send_and_drain(ledger, make_mail(key, to=sink.url, tenant=tenant, category=key))
    assert ([d.status for d in ledger.list()], len(sink.requests)) == (
        ["suppressed", "suppressed", "sent-to-provider"],
        2,
    )


@pytest.mark.parametrize("statuses", [{}, {"410": "opted-out"}])
def test_410_from_fixed_url_suppresses_no_recipient(open_ledger, sink, statuses):
    ledger = open_ledger(channels={"email": Webhook(url=sink.url, statuses=statuses)})
    sink.default = SinkReply(410)
    send_and_drain(ledger, make_mail("a", to=ANN))
    assert (len(sink.requests), list(ledger.suppressions())) == (1, [])


@pytest.mark.parametrize(
    ("scope", "expected"),
    [({}, set(CHANNELS)), ({"medium": "email"}, {"email", "bulk"}), ({"channel": "sms"}, {"sms"})],
)
def test_manual_suppression_covers_all_tenants_and_same_arguments_lift_it(ledger, scope, expected):
    assert ledger.suppress(ANN, **scope) == "suppressed"
    assert find_blocked_channels(ledger, tenant="acme") == find_blocked_channels(ledger) == expected
    assert (ledger.unsuppress(ANN, **scope), list(ledger.suppressions())) == ("lifted", [])


def test_all_tenants_false_covers_only_messages_without_tenant(ledger):
    ledger.suppress(ANN, all_tenants=False)
    assert (find_blocked_channels(ledger), find_blocked_channels(ledger, tenant="acme")) == (set(CHANNELS), set())
    assert [ledger.unsuppress(ANN, all_tenants=value) for value in (True, False)] == ["not-suppressed", "lifted"]


def test_category_is_compared_ignoring_case(ledger):
    assert ledger.suppress(ANN, category="Newsletter") == "suppressed"
    assert ledger.suppress(ANN, category="newsletter") == "already-suppressed"
    assert find_blocked_channels(ledger, category="newsletter") == set(CHANNELS)
    assert ledger.unsuppress(ANN, category="NEWSLETTER") == "lifted"


def test_scope_that_would_stop_nothing_is_rejected_with_its_near_match(ledger):
    ledger.send(make_mail("a", to=ANN, tenant="acme-17", category="newsletter"))
    for scope, message in [
        ({"tenant": "ACME_17"}, 'tenant: .* Did you mean "acme-17"'),
        ({"category": "newsleter"}, 'category: .* Did you mean "newsletter"'),
        ({"category": "newslettre"}, 'category: .* Did you mean "newsletter"'),
        ({"channel": "emial"}, 'Did you mean "email"'),
        ({"medium": "push"}, 'no configured channel has the medium "push"'),
        ({"medium": "sms", "channel": "sms"}, "not both"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            ledger.suppress(ANN, **scope)
    assert list(ledger.suppressions()) == []
    for scope in (
        {"tenant": "acme-1"},
        {"tenant": "acme-71"},
        {"category": "newsletter-de"},
        {"tenant": "rival", "category": "newsleter"},
    ):
        assert ledger.suppress(ANN, **scope) == "suppressed"


def test_lifting_one_source_keeps_and_reports_the_other(ledger):
    send_accepted(ledger, "a", "email")
    ledger.receipts([{"id": "a", **COMPLAINT}, {"id": "a", **HARD_BOUNCE}])
    result = pickle.loads(pickle.dumps(ledger.unsuppress(ANN, source="hard-bounce")))
    assert (result, [s.source for s in result.remaining]) == ("lifted", ["complaint"])
    assert "still suppressed by: complaint" in repr(result)
    assert find_blocked_channels(ledger) == {"email", "bulk"}


def test_lift_without_tenant_keeps_and_reports_suppression_of_tenant(ledger):
    for tenant in ("acme", "rival"):
        ledger.suppress(ANN, tenant=tenant, category="news")
    result = ledger.unsuppress(ANN, category="news")
    assert (result, [s.tenant for s in result.remaining]) == ("not-suppressed", ["rival", "acme"])
    assert [s.tenant for s in ledger.unsuppress(ANN, tenant="acme").remaining] == ["acme"]
    rival_cursor = result.remaining[0].cursor
    assert ledger.unsuppress(ANN, tenant="acme", cursor=rival_cursor) == "not-suppressed"
    assert (ledger.unsuppress(ANN, cursor=rival_cursor), [s.tenant for s in ledger.suppressions()]) == (
        "lifted",
        ["acme"],
    )


def test_format_1_suppression_keeps_its_scope_and_is_lifted_by_the_same_call(ledger):
    append_format_1_event(ledger, ev.RecipientSuppressed(actor="sendbook", source="opted-out"))
    ledger.receipts([{"kind": "opted-in", "to": ANN, "channel": channel} for channel in ("sms", None)])
    assert (find_blocked_channels(ledger), find_blocked_channels(ledger, tenant="acme")) == (set(CHANNELS), set())
    assert ledger.unsuppress(ANN) == "lifted"
    append_format_1_event(ledger, ev.RecipientSuppressed(actor="sendbook", source="hard-bounce"))
    assert find_blocked_channels(ledger) == set(CHANNELS) - {"crm"}


def test_format_1_lift_removes_every_source_of_its_scope_and_makes_older_bounce_stale(ledger, clock):
    send_accepted(ledger, "a", "email")
    bounced_at = clock.now
    for source, category in (("hard-bounce", None), ("manual", None), ("manual", "news")):
        append_format_1_event(ledger, ev.RecipientSuppressed(actor="ana", source=source, category=category))
    clock.advance("1h")
    append_format_1_event(ledger, ev.SuppressionLifted(actor="ana"))
    ledger.receipt(id="a", occurred_at=bounced_at, **HARD_BOUNCE)
    assert [s.category for s in ledger.suppressions()] == ["news"]
