"""Every interface reports the same numbers, over seeded random histories."""

import csv
import io
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from random import Random

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from sendbook import Channel, IllegalTransition, InvalidInput, Outcome, Retry
from sendbook.ledger.domain.lifecycle import Status
from sendbook.projections.engine import runner
from sendbook.web import create_app
from tests.projections.samples import UrlChannel, fail_due_deliveries, release_claim
from tests.support.invariants import read_view_rows
from tests.web.console.console_client import ConsoleClient

STEP_COUNT = 240
CHECK_INTERVAL = 20
TENANTS = (None, "acme", "rival")
CHANNELS = ("email", "sms", "hooks")
OUTCOMES = (
    *[Outcome.accepted()] * 4,
    *[Outcome.transient("503")] * 3,
    *[Outcome.channel_fault("401", party="channel")] * 2,
    Outcome.duplicate(),
    Outcome.uncertain("timeout"),
    Outcome.mailbox_full("5.2.2"),
    Outcome.content_rejected("spam"),
    Outcome.policy("blocked"),
)


class RandomHistory:
    """Each public method is one random step. An intervention is a manual retry or a cancellation."""

    def __init__(self, ledger, clock, random, has_interventions):
        self._ledger, self._clock, self._random = ledger, clock, random
        self._ids, self._claims = [], []
        self._steps = [*[self.send, self.claim, self.report] * 4, *[self.record_receipt, self.advance_clock] * 2]
        self._steps += [self.fail_channel, self.release_claim, self.toggle_pause]
        self._steps += [self.retry, self.retry, self.cancel] * has_interventions

    def run_step(self):
        with suppress(IllegalTransition, InvalidInput):
            (self._random.choice(self._steps) if self._ids else self.send)()

    def send(self):
        choose, now = self._random.choice, self._clock.now
        targets = [{"channel": name, "to": choose("abc")} for name in self._random.sample(CHANNELS, choose((1, 1, 2)))]
        options = choose(({}, {}, {"ordering_key": "account"}, {"send_at": now + timedelta(minutes=2)}))
        if len(targets) > 1 and not options:
            options = {"fallback": True}
        sent = self._ledger.send(
            key=f"key-{len(self._ids)}",
            body="Hello",
            targets=targets,
            tenant=choose(TENANTS),
            expires_at=now + timedelta(minutes=choose((3, 600))),
            **options,
        )
        self._ids += [delivery.id for delivery in self._ledger.deliveries(sent.id)]

    def claim(self):
        self._claims += self._ledger.claim(self._random.choice(CHANNELS), 3)

    def report(self):
        for _ in range(min(2, len(self._claims))):
            self._ledger.report(self._pop_claim(), self._random.choice(OUTCOMES))

    def fail_channel(self):
        fail_due_deliveries(self._ledger, Outcome.transient("503"), self._random.choice((*CHANNELS, "hooks")))

    def release_claim(self):
        if self._claims:
            release_claim(self._ledger, self._pop_claim())

    def record_receipt(self):
        kind = self._random.choice(("accepted", "delivered", "delivered", "bounced"))
        attempted_ids = [delivery.id for delivery in self._ledger.list() if delivery.attempts]
        self._ledger.receipt(
            id=self._random.choice(attempted_ids or self._ids), kind=kind, event_id=str(self._random.random())
        )

    def advance_clock(self):
        self._clock.advance(self._random.choice(("500ms", "5s", "45s")))

    def toggle_pause(self):
        if paused_channels := [hold.channel for hold in self._ledger.holds() if hold.kind == "pause"]:
            self._ledger.resume(paused_channels[0])
        else:
            self._ledger.pause(self._random.choice((*CHANNELS, "*")))

    def retry(self):
        options = self._random.choice(({}, {"new_copy": True}, {"to": "d"}))
        self._ledger.retry(self._random.choice(self._ids), **options)

    def cancel(self):
        self._ledger.cancel(self._random.choice(self._ids))

    def _pop_claim(self):
        return self._claims.pop(self._random.randrange(len(self._claims)))


def assert_statuses_agree(ledger, tenant):
    deliveries, stats = list(ledger.list(tenant=tenant)), ledger.stats(tenant=tenant)
    expected = Counter((delivery.channel, delivery.status) for delivery in deliveries)
    exported = io.StringIO()
    ledger.export(exported, tenant=tenant)
    assert (
        Counter((row["channel"], row["status"]) for row in csv.DictReader(exported.getvalue().splitlines())) == expected
    )
    assert (
        Counter((d.channel, status) for status in Status for d in ledger.list(tenant=tenant, status=status)) == expected
    )
    for counts in (ledger.totals(tenant=tenant).channels, {name: s.statuses for name, s in stats.channels.items()}):
        assert Counter({(name, status): counts[name][status] for name in counts for status in Status}) == expected


def assert_period_counts_agree(ledger, tenant, has_interventions):
    deliveries, stats = list(ledger.list(tenant=tenant)), ledger.stats(tenant=tenant)
    total, statuses = stats.total, Counter(delivery.status for delivery in deliveries)
    assert (total.recorded, total.attempts) == (len(deliveries), sum(delivery.attempts for delivery in deliveries))
    failure_count = sum(count for outcome, count in total.outcomes.items() if outcome not in ("accepted", "duplicate"))
    assert sum(total.failures_by_party.values()) == failure_count
    for name in ("attempts", "sent", "delivered", "failed", "expired"):
        counts = [getattr(point, name) for point in stats.series]
        assert min(counts) >= 0 and sum(counts) == getattr(total, name)
    actual = (total.sent - total.bounced, total.delivered, total.failed, total.expired)
    expected = (
        statuses[Status.SENT] + statuses["delivered"],
        *(statuses[s] for s in ("delivered", "failed", "expired")),
    )
    if has_interventions:
        # An intervention leaves the earlier result in the period's counts.
        assert all(
            actual_count >= expected_count for actual_count, expected_count in zip(actual, expected, strict=True)
        )
    else:
        assert actual == expected


def assert_web_agrees(ledger):
    statuses, total = Counter(delivery.status for delivery in ledger.list()), ledger.stats().total
    key = ledger.create_key("reader", ["read"])
    with TestClient(create_app(ledger)) as http:
        exposition = http.get("/metrics?window=24h", headers={"Authorization": f"Bearer {key}"}).text
        console = ConsoleClient(http)
        console.sign_in(key)
        tiles = console.get_page("/").get_texts(".stat-tiles strong")
    metrics = Counter()
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            metrics[sample.name, sample.labels.get("status")] += sample.value
    assert Counter({status: metrics["sendbook_deliveries", status] for status in Status}) == statuses
    for name in ("sent", "delivered", "failed", "expired"):
        assert metrics[f"sendbook_recent_{name}", None] == getattr(total, name)
    waiting_count = statuses["queued"] + statuses["delayed"] + statuses["uncertain"]
    expected_tiles = (total.recorded, total.sent, total.delivered, waiting_count, statuses["failed"])
    assert [*tiles[:4], tiles[5]] == list(map(str, expected_tiles))


@pytest.mark.parametrize("seed", range(6))
def test_stats_list_totals_export_metrics_and_console_agree(open_ledger, clock, monkeypatch, seed):
    settings = {"retry": Retry(max_attempts=3), "breaker": {"failures": 2}}
    channels = {
        "email": Channel(**settings),
        "sms": Channel(rate_limit=1, **settings),
        "hooks": UrlChannel(breaker={"failures": 1}),
    }
    ledger, has_interventions = open_ledger(channels=channels, random=Random(seed)), bool(seed % 2)
    history = RandomHistory(ledger, clock, Random(seed), has_interventions)
    for step_number in range(1, STEP_COUNT + 1):
        history.run_step()
        if step_number % CHECK_INTERVAL == 0:
            for tenant in (None, "acme"):
                assert_statuses_agree(ledger, tenant)
                assert_period_counts_agree(ledger, tenant, has_interventions)
    assert_web_agrees(ledger)
    live_rows = read_view_rows(ledger)
    for batch_size in (3, 4000):
        monkeypatch.setattr(runner, "EVENT_BATCH_SIZE", batch_size)
        ledger.rebuild()
        assert read_view_rows(ledger) == live_rows
