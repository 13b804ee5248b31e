"""What `holds` reports about destinations, missing workers and pauses, and the search by destination."""

import json
from datetime import timedelta

import pytest
from starlette.testclient import TestClient

from sendbook import Channel, Outcome
from sendbook.cli import main
from sendbook.ledger.domain.identity import IdFactory
from sendbook.web import create_app
from tests.projections.samples import UrlChannel, fail_due_deliveries, make_webhooks
from tests.support.mails import TRANSIENT_FAILURE, advance_and_drain, list_keys, make_mail, make_mails
from tests.web.console.console_client import ConsoleClient

FAILING_URL, OTHER_URL = "https://customer.example/hook", "https://customer.example/other"
BREAKER = {"failures": 2}


@pytest.fixture
def held_ledger(open_ledger):
    """The tenant "acme" has an open breaker at FAILING_URL. The tenant "rival" has sent to the same URL."""
    ledger = open_ledger(channels={"hooks": UrlChannel(breaker=BREAKER), "internal": Channel()})
    ledger.send_many(make_webhooks(2, f"{FAILING_URL}?token=1", "acme", tenant="acme"))
    fail_due_deliveries(ledger, TRANSIENT_FAILURE)
    ledger.send_many([*make_webhooks(1, FAILING_URL, "rival", tenant="rival"), *make_webhooks(1, OTHER_URL, "other")])
    fail_due_deliveries(ledger, Outcome.accepted())
    return ledger


def test_hold_names_its_destination_unless_masked_or_erased(held_ledger):
    [hold], [masked_hold] = held_ledger.holds(), held_ledger.holds(masked=True)
    assert (hold.kind, hold.destination_name, hold.tenant) == ("breaker", FAILING_URL, "acme")
    assert masked_hold == hold.model_copy(update={"destination_name": None, "tenant": None})
    held_ledger.erase(f"{FAILING_URL}?token=1")
    assert [erased_hold.destination_name for erased_hold in held_ledger.holds()] == [None]
    assert list_keys(held_ledger.list(destination=FAILING_URL)) == ["rival0"]
    assert len(list(held_ledger.list(destination=hold.destination))) == 2


def test_hold_keeps_its_start_time_across_probes(held_ledger, clock):
    [hold] = held_ledger.holds()
    clock.advance("1m")
    fail_due_deliveries(held_ledger, TRANSIENT_FAILURE)
    [probed_hold] = held_ledger.holds()
    assert probed_hold.at == hold.at and probed_hold.next_probe_at > clock.now


def test_probe_time_is_not_shown_once_it_has_passed(held_ledger, clock):
    assert [hold.is_probe_due for hold in held_ledger.holds()] == [False]
    held_ledger.send_many(make_webhooks(1, FAILING_URL, "held", tenant="acme"))
    assert "The next probe is at" in held_ledger.history("held0")[-1].text
    clock.advance("1h")
    for masked in (False, True):
        assert [hold.is_probe_due for hold in held_ledger.holds(masked=masked) if hold.kind == "breaker"] == [True]
    assert held_ledger.history("held0")[-1].text.endswith("The next attempt is a probe.")


def test_search_and_bulk_commands_accept_the_name_or_the_digest(held_ledger):
    [hold] = held_ledger.holds()
    assert list_keys(held_ledger.list(destination=hold.destination)) == ["acme0", "acme1"]
    assert list_keys(held_ledger.list(destination=FAILING_URL)) == ["acme0", "acme1", "rival0"]
    assert list_keys(held_ledger.list(destination=FAILING_URL, tenant="rival")) == ["rival0"]
    assert list_keys(held_ledger.list(destination=hold.destination, tenant="rival")) == []
    assert list_keys(held_ledger.list(destination="https://unknown.example/")) == []
    assert held_ledger.cancel_all(status="delayed", destination=FAILING_URL).matched == 2
    held_ledger.retry("acme0", tenant="acme", to=OTHER_URL)
    assert list_keys(held_ledger.list(destination=OTHER_URL)) == ["acme0", "other0"]
    assert list_keys(held_ledger.list(destination=hold.destination)) == ["acme1"]


def test_format_1_destination_is_named_by_host_and_port(open_ledger, monkeypatch):
    ledger = open_ledger(channels={"hooks": UrlChannel(breaker=BREAKER)})
    compute_digest = IdFactory.compute_destination_digest
    with monkeypatch.context() as patch:
        patch.setattr(
            IdFactory, "compute_destination_digest", lambda self, *_: compute_digest(self, None, "customer.example:443")
        )
        ledger.send_many(make_webhooks(2, FAILING_URL, "old", tenant="acme"))
    fail_due_deliveries(ledger, TRANSIENT_FAILURE)
    assert [(hold.destination_name, hold.tenant) for hold in ledger.holds()] == [("customer.example:443", None)]
    assert list_keys(ledger.list(destination="customer.example:443", tenant="acme")) == ["old0", "old1"]


def test_tenant_sees_only_the_holds_on_its_own_deliveries(held_ledger):
    for channel in ("internal", "hooks"):
        held_ledger.pause(channel, actor="ann", reason="Rival's abuse")
    for tenant, expected_kinds in (("acme", ["pause", "breaker"]), ("rival", ["pause"]), ("nobody", [])):
        holds = held_ledger.holds(tenant=tenant)
        assert [hold.kind for hold in holds] == expected_kinds
        assert all((hold.channel, hold.actor, hold.reason) == ("hooks", None, None) for hold in holds)


@pytest.mark.parametrize(
    ("scopes", "tenant", "is_listed", "is_named"),
    [
        (["read", "content"], None, True, True),
        (["read"], None, True, False),
        (["read", "content"], "acme", True, True),
        (["read"], "acme", True, False),
        (["read", "content"], "rival", False, False),
    ],
)
def test_api_and_console_name_a_destination_only_to_its_content_readers(
    held_ledger, scopes, tenant, is_listed, is_named
):
    [hold] = held_ledger.holds()
    held_ledger.pause("internal")
    key = held_ledger.create_key("reader", scopes, tenant=tenant)
    with TestClient(create_app(held_ledger)) as http:
        console, headers = ConsoleClient(http), {"Authorization": f"Bearer {key}"}
        console.sign_in(key)
        for body in (
            http.get("/v1/holds", headers=headers).text,
            *(console.get_page(p).source for p in ("/", "/channels")),
        ):
            assert (hold.destination in body, FAILING_URL in body) == (is_listed, is_named)
            assert ("internal" in body) == (tenant is None)
            assert tenant or ("acme" in body) == is_named
        response = http.get("/v1/deliveries", params={"destination": hold.destination}, headers=headers)
        assert len(response.json()["items"]) == 2 * is_listed
        assert len(console.get_page("/deliveries", destination=hold.destination).delivery_ids) == 2 * is_listed
        assert (
            len(console.get_page("/deliveries", q=FAILING_URL).delivery_ids) == {None: 3, "acme": 2, "rival": 1}[tenant]
        )


def test_holds_command_prints_a_name_that_list_accepts(db, open_ledger, capsys):
    ledger = open_ledger(channels={"hooks": UrlChannel(breaker=BREAKER)})
    ledger.send_many(make_webhooks(2, FAILING_URL, "acme", tenant="acme"))
    fail_due_deliveries(ledger, TRANSIENT_FAILURE)
    assert main(["holds", "--db", db]) == 0
    assert f"{FAILING_URL}  acme" in capsys.readouterr().out
    assert main(["list", "--db", db, "--json", "--destination", FAILING_URL]) == 0
    assert [json.loads(line)["key"] for line in capsys.readouterr().out.splitlines()] == ["acme0", "acme1"]


def test_channel_breaker_holds_a_delivery_that_has_a_destination(open_ledger):
    ledger = open_ledger(channels={"hooks": UrlChannel(breaker=BREAKER)})
    ledger.send_many([*make_webhooks(1, FAILING_URL, "a"), *make_webhooks(1, OTHER_URL, "b")])
    fail_due_deliveries(ledger, Outcome.channel_fault("bad-key", party="channel"))
    ledger.send_many(make_webhooks(1, "https://healthy.example/", "held"))
    assert (ledger.status("held0").status, ledger.status("held0").waiting_for) == ("delayed", "breaker")
    assert "as hooks keeps failing" in ledger.history("held0")[-1].text


def test_destination_breaker_is_attributed_to_the_receiver(held_ledger):
    held_ledger.send_many(make_webhooks(1, FAILING_URL, "held", tenant="acme"))
    assert "as its receiver keeps failing" in held_ledger.history("held0", tenant="acme")[-1].text
    assert [(finding.check, finding.severity) for finding in held_ledger.doctor().findings] == [
        ("destination-breaker", "notice")
    ]


def test_missing_worker_is_a_hold_and_an_alert_while_deliveries_are_due(ledger, clock):
    ledger.send(make_mail("a", send_at=clock.now + timedelta(minutes=1)))
    assert ledger.holds() == ledger.alerts() == []
    clock.advance("2m")
    [hold] = ledger.holds()
    assert (hold.kind, hold.channel, hold.at) == ("worker", "email", clock.now - timedelta(minutes=1))
    assert [(alert.kind, alert.channel) for alert in ledger.alerts()] == [("no-worker", "email")]
    ledger.work(drain=True)
    assert ledger.holds() == ledger.alerts() == []


def test_expiry_during_a_pause_is_counted_and_alerted_with_or_without_a_worker(ledger, clock):
    ledger.send(make_mail("before", expires_at=clock.now))
    advance_and_drain(ledger, clock, "1s")
    clock.advance("1s")
    ledger.pause("*")
    expires_at = clock.now + timedelta(minutes=5)
    ledger.send_many([*make_mails(2, expires_at=expires_at), make_mail("a", tenant="acme", expires_at=expires_at)])
    assert [hold.expired for hold in ledger.holds()] == [0]
    clock.advance("5m")
    for _ in ("unrecorded", "recorded"):
        assert [hold.expired for tenant in (None, "acme") for hold in ledger.holds(tenant=tenant)] == [3, 1]
        alerts = {alert.kind: alert.text for alert in ledger.alerts()}
        assert alerts["expired-while-paused"] == "email: 3 deliveries have expired while the channel is paused."
        ledger.work(drain=True)
    assert [entry.data["alert"] for entry in ledger.events() if entry.type == "alert-raised"] == [
        "expired-while-paused"
    ]
    ledger.resume("*")
    assert ledger.alerts() == []


def test_reports_stay_short_with_many_open_breakers(open_ledger):
    breaker_count = 120
    ledger = open_ledger(channels={"hooks": UrlChannel(breaker={"failures": 1})})
    ledger.send_many(
        [webhook for n in range(breaker_count) for webhook in make_webhooks(1, f"https://host{n}.example/", f"{n}-")]
    )
    fail_due_deliveries(ledger, TRANSIENT_FAILURE)
    assert len({hold.destination_name for hold in ledger.holds()}) == breaker_count
    [notice] = [finding.text for finding in ledger.doctor().findings if "breaker" in finding.check]
    assert f"{breaker_count} destinations have an open circuit breaker" in notice
    with TestClient(create_app(ledger)) as http:
        console = ConsoleClient(http)
        console.sign_in(ledger.create_key("ops", ["admin"]))
        page = console.get_page("/channels")
        assert page.get_texts("section .badge") == [f"{breaker_count} destinations held"]
        assert max(body.count(".example/") for body in (page.source, console.get_page("/").source)) == 25


def test_fallback_step_past_its_time_budget_has_not_expired(open_ledger, clock):
    ledger = open_ledger(channels={"push": Channel(), "sms": Channel()})
    ledger.pause("push")
    targets = [{"channel": channel, "to": "ann"} for channel in ledger.channels]
    ledger.send(key="code", targets=targets, body="x", fallback=True, expires_at=clock.now + timedelta(minutes=10))
    for duration, expected_count in (("6m", 0), ("4m", 1)):
        clock.advance(duration)
        assert [hold.expired for hold in ledger.holds()] == [expected_count]


def test_missing_worker_is_a_hold_while_only_parked_deliveries_are_due(held_ledger, clock):
    held_ledger.send_many(make_webhooks(2, FAILING_URL, "held", tenant="acme"))
    held_ledger.cancel("acme0", tenant="acme")
    held_ledger.cancel("acme1", tenant="acme")
    assert held_ledger.claim("hooks") == []
    clock.advance("10m")
    assert [hold.kind for hold in held_ledger.holds()] == ["worker", "breaker"]
    assert held_ledger.holds(tenant="rival") == []
    for key in ("held0", "held1"):
        held_ledger.cancel(key, tenant="acme")
    assert [hold.kind for hold in held_ledger.holds()] == ["breaker"]


def test_moved_ledger_is_reported_as_moved_and_counts_no_expiry(db, ledger, clock, tmp_path, capsys):
    sent = ledger.send(make_mail("a", expires_at=clock.now + timedelta(minutes=1)))
    console = ConsoleClient(TestClient(create_app(ledger)))
    console.sign_in(ledger.create_key("ops", ["admin"]))
    ledger.copy(str(tmp_path / "moved.db"), move=True)
    assert "moved to another database" in ledger.history("a")[-1].text
    clock.advance("2m")
    assert [(hold.channel, hold.moved, hold.expired) for hold in ledger.holds()] == [("*", True, None)]
    assert ledger.alerts() == []
    assert [(finding.check, finding.severity) for finding in ledger.doctor().findings] == [("moved", "problem")]
    assert main(["holds", "--db", db]) == 0
    assert "move to another database" in capsys.readouterr().out
    for path in ("/", "/channels", f"/deliveries/{sent.id}"):
        source = console.get_page(path).source
        assert "moved to another database" in source
        assert not [text for text in ("Resume all", "once the channel is resumed", "/cancel") if text in source]


@pytest.mark.parametrize("healthy_count", [0, 10])
def test_stats_count_only_what_a_destination_breaker_holds_as_delayed(held_ledger, clock, healthy_count):
    """The number of healthy deliveries decides which of two queries counts the held ones."""
    later = make_webhooks(1, FAILING_URL, "later", tenant="acme", send_at=clock.now + timedelta(days=1))
    held_ledger.send_many([*make_webhooks(3, FAILING_URL, "held", tenant="acme"), *later])
    held_ledger.send_many(make_webhooks(healthy_count, OTHER_URL, "healthy", tenant="acme"))
    statuses = held_ledger.stats().total.statuses
    assert (statuses["queued"], statuses["delayed"]) == (1 + healthy_count, 2 + 3)
