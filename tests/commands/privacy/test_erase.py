import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sendbook import IllegalTransition, InvalidInput, Ledger, Outcome, StoreUnavailable
from sendbook.commands import erase
from tests.support.ledgers import drain_with_retries, list_event_types
from tests.support.raw_database import find_residual_data, insert_into_inbox, open_raw_connection

ANN, BOB = "ann@example.test", "bob@example.test"


def send_email(ledger, key, to=ANN, **fields):
    return ledger.send(**{"key": key, "channel": "email", "to": to, "body": f"body of {key}", **fields}).id


def test_erase_removes_all_subject_data_from_database_and_log_verifies(ledger, provider, clock, db):
    provider.script_outcomes(
        "failed", Outcome.transient("451", "greylisted-detail"), Outcome.invalid_address("550", ANN)
    )
    send_email(ledger, "secret-key", subject="secret-subject", ref="secret-ref", body="secret-body " * 3000)
    send_email(ledger, "failed", attachments=[{"filename": "secret-file", "content": b"x"}])
    send_email(ledger, "bobs", BOB)
    drain_with_retries(ledger, clock, 1)
    send_email(ledger, "pending", ordering_key="secret-group")
    ledger.cancel("failed", reason="secret-reason")
    ledger.receipt(kind="delivered", id="secret-key", detail="receipt-detail")
    ledger.receipt(kind="bounced", to=ANN.upper(), detail="unmatched-detail")
    ledger.receipt(kind="unreadable", detail=f'{{"rcpt": "{ANN}", "text": "garbled-detail"}}')
    ledger.suppress(ANN, category="news", reason="suppression-detail")
    with open_raw_connection(db) as connection:
        send_email(ledger, "in-the-inbox", connection=connection)
        send_email(ledger, "secret-key", body="conflicting-body", connection=connection)
    insert_into_inbox(db, f'{{"to": "{ANN}", broken-row')
    secrets = [ANN, ANN.upper(), "body of failed", "body of pending", "in-the-inbox", "conflicting-body", "broken-row"]
    secrets += [f"secret-{part}" for part in ("key", "subject", "ref", "body", "file", "group", "reason")]
    secrets += [f"{source}-detail" for source in ("greylisted", "receipt", "unmatched", "garbled", "suppression")]
    assert find_residual_data(db, *secrets) == secrets

    erasure = ledger.erase(" Ann <ANN@Example.test>", actor="dpo", reason="Ann Smith asked")

    assert find_residual_data(db, *secrets, "Ann Smith", BOB, "body of bobs") == [BOB, "body of bobs"]
    assert (erasure.deliveries, erasure.cancelled, erasure.inbox_rows, erasure.unmatched_receipts) == (4, 2, 2, 2)
    assert (erasure.suppressions_kept, erasure.actor, erasure.reason) == (2, "dpo", "Ann Smith asked")
    assert ANN not in erasure.model_dump_json()
    assert not [*ledger.list(to=ANN), *ledger.list(ref="secret-ref"), *ledger.person(BOB, tenant="other")]
    assert ledger.verify().problems == []


def test_erase_cancels_open_deliveries_and_preserves_terminal_statuses(ledger, provider, clock):
    provider.script_outcomes("in-backoff", Outcome.transient("503"))
    ids = [send_email(ledger, "done"), send_email(ledger, "in-backoff")]
    ledger.work(drain=True)
    ids.append(send_email(ledger, "queued"))
    ledger.erase(ANN)
    drain_with_retries(ledger, clock, 1)
    assert sorted(provider.keys) == ["done", "in-backoff"]
    assert [(s.status, s.cause, s.erased, s.to) for s in map(ledger.status, ids)] == [
        ("sent-to-provider", None, True, None),
        *[("cancelled", "erased", True, None)] * 2,
    ]


def test_opt_out_stays_in_force_after_address_is_erased(ledger, provider):
    ledger.suppress(ANN, category="news", source="opted-out")
    ledger.erase(ANN)
    assert [(s.to, s.category) for s in ledger.suppressions()] == [(None, "news")]
    send_email(ledger, "newsletter", category="news")
    send_email(ledger, "reset")
    ledger.work(drain=True)
    assert (provider.keys, ledger.status("newsletter").status) == (["reset"], "suppressed")


def test_rebuild_late_receipt_retry_and_repeated_key_restore_no_erased_data(ledger, provider, db):
    provider.script_outcomes("k", Outcome.accepted("p-1"))
    id = send_email(ledger, "k")
    ledger.work(drain=True)
    ledger.erase(ANN)
    assert ledger.send(key="k", channel="email", to=ANN, body="body of k").duplicate
    assert ledger.receipt(kind="bounced", cause="invalid-address", provider_id="p-1", to=ANN, detail=ANN).id == id
    assert ledger.receipt(kind="opted-out", to=ANN, detail=ANN).result == "unmatched"
    with pytest.raises(IllegalTransition, match="erased"):
        ledger.retry(id, to=BOB)
    ledger.rebuild()
    ledger.work(drain=True)
    assert (provider.keys, find_residual_data(db, ANN, "body of k"), list(ledger.list(to=ANN))) == (["k"], [], [])
    assert {s.source for s in ledger.suppressions(ANN)} == {"hard-bounce", "opted-out"}


def test_unmatched_receipt_that_mentions_erased_address_is_stored_without_detail(ledger):
    ledger.erase([ANN, "+15550100000"])
    for address in (ANN.upper(), "+15550100000", BOB):
        ledger.receipt(kind="unreadable", detail=f"Failed for <{address}>.")
    assert [receipt.detail for receipt in ledger.unmatched_receipts()] == [None, None, f"Failed for <{BOB}>."]


@pytest.mark.parametrize("outcome", [Outcome.invalid_address("550", ANN), Outcome.transient("451", ANN)])
def test_erase_reports_in_flight_attempt_and_stores_its_result_without_detail(ledger, db, outcome):
    id = send_email(ledger, "k")
    [claim] = ledger.claim("email")
    assert ledger.erase(ANN).may_still_arrive == 1
    ledger.report(claim, outcome)
    assert list_event_types(ledger, id)[-3:] == ["cancelled", "content-erased", "attempt-failed"]
    assert (find_residual_data(db, ANN), ledger.status(id).status) == ([], "cancelled")


@pytest.mark.parametrize("erased", [ANN, "typo@example.test"])
def test_corrected_delivery_is_erased_by_either_address(ledger, provider, db, erased):
    provider.script_outcomes("k", Outcome.invalid_address("550"))
    send_email(ledger, "k", "typo@example.test")
    ledger.work(drain=True)
    ledger.retry("k", to=ANN)
    ledger.work(drain=True)
    erasure = ledger.erase(erased)
    assert (erasure.deliveries, erasure.to_others) == (1, erased != ANN)
    assert (find_residual_data(db, ANN, "typo@example.test"), len(list(ledger.suppressions()))) == ([], 1)


def test_tenant_erasure_and_export_exclude_other_tenants(ledger, db):
    for tenant in ("acme", "zenith"):
        send_email(ledger, f"{tenant}-key", tenant=tenant)
        ledger.suppress(ANN, tenant=tenant, category="news", reason=f"{tenant}-reason")
        ledger.receipt(kind="bounced", to=ANN, tenant=tenant, event_id=tenant, detail=f"{tenant}-unmatched")
        insert_into_inbox(db, json.dumps({"to": ANN, "tenant": tenant, "body": f"{tenant}-inbox"}))
    ledger.suppress(ANN, all_tenants=True, reason="everyones-reason")
    exported = "".join(record.model_dump_json() for record in ledger.person(ANN, tenant="acme"))
    assert "zenith" not in exported and "everyones" not in exported

    erasure = ledger.erase(ANN, tenant="acme", mentions=True)
    for tenant in ("acme", "zenith"):
        ledger.receipt(kind="delayed", to=ANN, tenant=tenant, detail=f"{tenant}-late")

    assert (erasure.deliveries, erasure.inbox_rows, erasure.unmatched_receipts, erasure.suppressions_kept) == (1,) * 4
    suffixes = ("key", "reason", "unmatched", "inbox", "late")
    acme_values, zenith_values = ([f"{tenant}-{suffix}" for suffix in suffixes] for tenant in ("acme", "zenith"))
    assert find_residual_data(db, *acme_values, *zenith_values, "everyones-reason") == [
        *zenith_values,
        "everyones-reason",
    ]
    assert all(part in exported for part in acme_values[:4])
    assert ledger.status("zenith-key", tenant="zenith").status == "queued"
    assert ledger.verify().problems == []


def test_preview_returns_same_counts_and_appends_no_events(ledger):
    send_email(ledger, "a")
    send_email(ledger, "b", "+1 555 010 0000")
    send_email(ledger, "c", BOB, body=f"about {ANN}")
    ledger.receipt(kind="bounced", to=ANN)
    events_before = list(ledger.events())
    preview = ledger.erase([ANN, "+15550100000"], mentions=True, preview=True)
    assert list(ledger.events()) == events_before
    erasure = ledger.erase([ANN, "+15550100000"], mentions=True)
    excluded_fields = {"preview", "files_scrubbed"}
    assert (preview.deliveries, preview.model_dump(exclude=excluded_fields)) == (
        3,
        erasure.model_dump(exclude=excluded_fields),
    )


def test_rerun_completes_interrupted_erasure_and_is_idempotent(ledger, db, monkeypatch):
    send_email(ledger, "k")
    ledger.receipt(kind="bounced", to=ANN)

    def raise_store_unavailable(*_, **__):
        raise StoreUnavailable("gone")

    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(erase, "erase_receipts", raise_store_unavailable)
        ledger.erase(ANN)
    assert ledger.erase(ANN).unmatched_receipts == 1
    events = list(ledger.events())
    assert (ledger.erase(ANN).deliveries, list(ledger.events()), find_residual_data(db, ANN)) == (0, events, [])


def test_retry_that_commits_during_erasure_is_cancelled(ledger, provider, monkeypatch):
    provider.script_outcomes("k", Outcome.content_rejected("554"))
    id = send_email(ledger, "k")
    ledger.work(drain=True)
    erase_deliveries, concurrent_commands = erase.erase_deliveries, [lambda: ledger.retry(id, reason="try again")]

    def erase_then_commit_retry(*arguments):
        erase_deliveries(*arguments)
        while concurrent_commands:
            concurrent_commands.pop()()

    monkeypatch.setattr(erase, "erase_deliveries", erase_then_commit_retry)
    assert ledger.erase(ANN).cancelled == 1
    assert list_event_types(ledger, id)[-3:] == ["retry-authorized", "cancelled", "content-erased"]
    assert "try again" not in str(ledger.history(id))


def test_erase_under_load_removes_earlier_deliveries_and_loses_no_others(db, provider):
    stop = threading.Event()
    with Ledger(db, channels={"email": provider.make_channel()}) as ledger, ThreadPoolExecutor(2) as executor:
        addresses = [f"p{n}@example.test" for n in range(6)]
        ledger.send_many({"key": f"{n}", "channel": "email", "to": addresses[n % 6], "body": "x"} for n in range(600))
        worker_future = executor.submit(ledger.work, stop=stop)
        sender_future = executor.submit(lambda: [send_email(ledger, f"bob-{n}", BOB) for n in range(60)])
        try:
            erasures = [ledger.erase(address) for address in addresses]
            sender_future.result()
        finally:
            stop.set()
        worker_future.result()
        ledger.work(drain=True)
        assert [erasure.deliveries for erasure in erasures] == [100] * 6
        assert False not in [erasure.files_scrubbed for erasure in erasures]
        assert sorted(m.key for m in provider.messages if m.to == BOB) == sorted(f"bob-{n}" for n in range(60))
        assert (find_residual_data(db, *addresses), ledger.verify().ok) == ([], True)


def test_repeated_erasures_leave_no_stale_row_copies_in_sqlite_pages(tmp_path, provider):
    db, rng = str(tmp_path / "sendbook.db"), random.Random(1)
    addresses = [f"p{n:02}@example.test" for n in range(20)]
    rows = [{"key": f"{n}", "to": rng.choice(addresses), "body": "x" * rng.randrange(1, 600)} for n in range(3000)]
    with Ledger(db, channels={"email": provider.make_channel()}) as ledger:
        ledger.send_many(row | {"channel": "email"} for row in rows)
        insert_into_inbox(db, *map(json.dumps, rows[:1000]))
        for address in addresses[:16]:
            ledger.erase(address)
        assert find_residual_data(db, *addresses) == addresses[16:]


def test_reader_that_pins_write_ahead_log_is_reported_and_rerun_scrubs_it(tmp_path, provider, monkeypatch):
    db = str(tmp_path / "sendbook.db")
    with Ledger(db, channels={"email": provider.make_channel()}) as ledger:
        send_email(ledger, "k")
        with open_raw_connection(db) as reader, monkeypatch.context() as patch:
            patch.setattr(erase, "SCRUB_TIMEOUT_SECONDS", 0.05)
            reader.execute("BEGIN").execute("SELECT count(*) FROM sendbook_log").fetchall()
            assert (ledger.erase(ANN).files_scrubbed, find_residual_data(db, ANN)) == (False, [ANN])
        assert (ledger.erase(ANN).files_scrubbed, find_residual_data(db, ANN)) == (True, [])


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        ({"to": " "}, "to"),
        ({"to": []}, "to"),
        ({"to": None}, "to"),
        ({"to": "a\0"}, "to"),
        ({"to": ANN, "tenant": ""}, "tenant"),
        ({"to": ANN, "actor": ANN}, "actor"),
    ],
)
def test_invalid_argument_is_rejected_by_name_and_erases_nothing(tmp_path, arguments, parameter):
    with Ledger(tmp_path / "sendbook.db") as ledger:
        with pytest.raises(InvalidInput, match=f"^{parameter}"):
            ledger.erase(**arguments)
        assert not list(ledger.events())
