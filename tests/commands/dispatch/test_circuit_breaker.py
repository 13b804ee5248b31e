"""Opening, probing and closing circuit breakers."""

from typing import override

from sendbook import Breaker, Channel, Outcome
from tests.support.mails import (
    CONTENT_REJECTED,
    TRANSIENT_FAILURE,
    claim_and_report,
    list_keys,
    make_mail,
    make_mails,
    send_and_drain,
)


class PerDomainChannel(Channel):
    @override
    def destination(self, to):
        return to.partition("@")[2]


def test_breaker_blocks_only_its_destination_and_closes_after_successful_probe(open_ledger, clock):
    channels = {"email": PerDomainChannel(breaker={"failures": 3})}
    ledger, peer = open_ledger(channels=channels), open_ledger(channels=channels)
    ledger.send_many(make_mail(f"down{n}", to=f"{n}@down.test") for n in range(10))
    claim_and_report(ledger, TRANSIENT_FAILURE, limit=3)
    ledger.send(make_mail("up", to="a@up.test"))
    assert list_keys(claim_and_report(peer, Outcome.accepted())) == ["up"]
    assert (ledger.status("down9").status, ledger.status("down9").waiting_for) == ("delayed", "breaker")
    for outcome in (TRANSIENT_FAILURE, Outcome.accepted()):
        clock.advance("30s")
        [probe] = ledger.claim("email", 10)
        assert peer.claim("email", 10) == []
        ledger.report(probe, outcome)
    assert ledger.holds() == []
    assert len(peer.claim("email", 10)) == 9


def test_rejected_content_does_not_open_breaker(open_email, provider):
    ledger = open_email(breaker={"failures": 3})
    provider.default = CONTENT_REJECTED
    send_and_drain(ledger, *make_mails(10))
    assert ledger.holds() == []


def test_probes_rotate_among_tenants(open_ledger, clock):
    ledger = open_ledger(channels={"hooks": Channel(breaker=Breaker(failures=5))})
    ledger.send_many({"key": str(n), "channel": "hooks", "tenant": "a-broken", "body": "x"} for n in range(100))
    ledger.report_many((claim, Outcome.channel_fault("http-404")) for claim in ledger.claim("hooks", 5))
    healthy = ledger.send(key="1", channel="hooks", tenant="b-healthy", body="x")
    assert ledger.status(healthy.id).waiting_for == "breaker"

    probed_tenants = []
    for _ in range(2):
        clock.advance("10s")
        probed_tenants += [claim.message.tenant for claim in ledger.claim("hooks", 5)]

    assert probed_tenants[:2] == ["a-broken", "b-healthy"]
