"""Values that released ledgers store or have handed out. A change to any of them breaks stored data.

Release 0.1.0 wrote the files in `formats/`. Never regenerate them to make a test pass.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from sendbook import Channel, Conflict, Outcome
from sendbook.ledger.domain import flow_control
from sendbook.ledger.proofs.keys import to_base64
from sendbook.ledger.proofs.leaves import compute_leaf_hashes
from sendbook.ledger.proofs.merkle import TreeBuilder
from sendbook.ledger.store.merkle_tree import MIN_STORED_LEVEL
from sendbook.ledger.store.rows import LogRow
from sendbook.web.console.sessions import Sessions
from tests.support.internals import get_store

FORMATS_DIRECTORY = Path(__file__).parent / "formats"
CONFIG = {"public_url": "https://sendbook.example.test", "alerts": {"max_lag": "1m"}}


class MultiHostChannel(Channel):
    def destination(self, to):
        return to.split("/")[2]


def record_seeded_events(ledger, clock):
    """Use every digest label, on one thread. Return the Message of each attempt."""
    newsletter = {"channel": "email", "to": "Zoë <ZOE@Example.test>", "category": "news", "tenant": "shop"}
    attachment = {"filename": "a.txt", "content": b"\x00\xff", "content_type": "text/plain"}
    ledger.send(key="text", body="Hello, Zoë.", ref="order-1", ordering_key="order-1", sequence=2, **newsletter)
    ledger.send(key="text", body="Hello, Zoë.", **newsletter)
    with suppress(Conflict):
        ledger.send(key="text", body="Other content.", **newsletter)
    ledger.send(key="json", channel="hooks", to="https://a.example.test/in", kind="paid", data={"b": [1.5], "a": None})
    targets = [{"channel": "email", "to": "first@example.test"}, {"channel": "email", "to": "+1 202 555 0143"}]
    ledger.send(key="parts", targets=targets, fallback=True, subject="S", html="<p>H</p>", attachments=[attachment])

    claims = sorted([*ledger.claim("email", 10), *ledger.claim("hooks")], key=lambda claim: claim.message.key)
    clock.advance("250ms")
    outcomes = [Outcome.accepted(), Outcome.content_rejected("413", "Too large."), Outcome.accepted("provider-1")]
    ledger.report_many(zip(claims, outcomes, strict=True))
    ledger.receipt(kind="delivered", channel="email", provider_id="provider-1", occurred_at="2027-01-01T09:00:01Z")
    ledger.receipt(kind="bounced", provider_id="unknown", to="x@example.test", cause="policy", event_id="event-1")
    ledger.retry(claims[1].message.id, new_copy=True, command_key="ticket-1", actor="support")
    claims += ledger.claim("email", 10)
    ledger.unsubscribe(claims[2].message.unsubscribe_url.rpartition("/")[2])
    ledger.pause("email", actor="operator", reason="Maintenance.")
    ledger.send(key="ordered", channel="email", to="y@example.test", body="b", tenant="shop", ordering_key="order-2")
    return [claim.message for claim in claims]


def collect_values(ledger, clock):
    messages = record_seeded_events(ledger, clock)
    store = get_store(ledger)
    ledger.holds()

    def select(sql):
        return [
            [cell.hex() if isinstance(cell, bytes) else cell for cell in row] for row in store.database.fetch_rows(sql)
        ]

    return {
        "ledger_id": store.id,
        "log": select("SELECT * FROM sendbook_log ORDER BY position"),
        "content": select("SELECT * FROM sendbook_content ORDER BY position"),
        "handoff_keys": [message.handoff_key for message in messages],
        # The released token is the part before the encrypted scope.
        "unsubscribe_urls": [m.unsubscribe_url and re.sub(r"\.[\w-]+$", "", m.unsubscribe_url) for m in messages],
        "search_terms": select("SELECT recipient, ref, key FROM sendbook_deliveries ORDER BY first_position"),
        "provider_id_terms": select("SELECT blind_index FROM sendbook_aliases ORDER BY blind_index"),
    }


@pytest.fixture
def seeded_ledger(open_ledger):
    return open_ledger(CONFIG, channels={"email": Channel(), "hooks": MultiHostChannel()}, random=Random(1))


@pytest.fixture
def released_values():
    return json.loads((FORMATS_DIRECTORY / "1.seeded.json").read_text("utf-8"))


def test_seeded_ledger_has_released_ids_digests_and_event_bytes(seeded_ledger, clock, released_values):
    # A fallback target keeps the expiry that its status showed, where 0.1.0 extended it when the target opened.
    [fallback_row] = [row for row in released_values["log"] if row[5] == "fallback-started"]
    fallback_row[6] = bytes.fromhex(fallback_row[6]).replace(b"1799053200250", b"1799053200000").hex()
    # The migration derives ordering groups again, and the root has its own test.
    del released_values["ordering_groups"], released_values["merkle_root"]
    values = collect_values(seeded_ledger, clock)
    # 0.1.0 did not record the digest of the arguments of a retry with a command key.
    [retry_row] = [row for row in values["log"] if row[5] == "retry-authorized"]
    retry_row[6] = re.sub(rb',"arguments":"[^"]+"', b"", bytes.fromhex(retry_row[6])).hex()
    assert values == released_values


def test_released_log_rows_have_released_merkle_root(released_values):
    rows = [
        LogRow(*numbers, bytes.fromhex(stream_id), event_type, bytes.fromhex(data))
        for *numbers, stream_id, event_type, data in released_values["log"]
    ]
    tree = TreeBuilder()
    tree.append_leaves(compute_leaf_hashes(rows), MIN_STORED_LEVEL)
    assert to_base64(tree.compute_root()) == released_values["merkle_root"]


def test_flow_control_streams_and_console_cookie_key_have_released_digests(seeded_ledger):
    identities = get_store(seeded_ledger).id_factory
    assert flow_control.get_breaker_stream_id(identities, "hooks", "d").hex() == "c4daafe6cc3f78e0299bb7d25d1c23e0"
    assert flow_control.get_availability_stream_id(identities, "hooks").hex() == "17a207db735bb821fd334d5c4be616e8"
    assert Sessions(seeded_ledger).cookie_key.hex() == "d95bfa1416ff69b45ef136722ddb3bf2"


def test_alert_stream_has_released_id(seeded_ledger, clock):
    seeded_ledger.send(key="late", channel="hooks", to="https://a.example.test/in", body="b")
    clock.advance("1h")
    seeded_ledger.work(drain=True)
    alert_stream_ids = [entry.stream for entry in seeded_ledger.events() if entry.type == "alert-raised"]
    assert alert_stream_ids == ["a978928e903444165d4cf4582fe67257"]
