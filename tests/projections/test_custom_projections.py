"""Custom projections: running, halting, versioning and validation."""

import sys
import threading
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime

import pytest

from sendbook import ConfigError, InvalidInput, Ledger, ProjectionHalted, StoreError
from sendbook.cli import main
from sendbook.events import Acknowledged, IntentRecorded
from tests.projections.samples import (
    ByType,
    Count,
    count_log_events,
    get_counts,
    get_view_state,
    make_projection,
    run_query,
    send_emails,
)
from tests.support.mails import make_mail
from tests.support.raw_database import open_raw_connection
from tests.support.waiting import run_worker, wait_until


def make_failing_projection(position, **members):
    """Return a projection that raises at `position`, after it has modified the row."""

    def apply(self, row, recorded):
        row.events += 1
        if recorded.position == position:
            raise ZeroDivisionError("no\0good")

    return make_projection(apply=apply, **members)


def test_projection_replays_the_log_and_workers_apply_later_events(ledger, db):
    send_emails(ledger, 300)
    ledger.register(ByType)
    ledger.work(drain=True)
    send_emails(ledger, 5, "later")
    ledger.work(drain=True)
    rows = run_query(db, "SELECT key, events FROM sendbook_projection_by_type")
    assert dict(rows) == count_log_events(ledger)
    assert (ledger.row(ByType, "acknowledged"), ledger.row(ByType, "\0")) == (Count(305), None)


def test_raising_projection_halts_before_the_event_without_affecting_others(ledger, provider, db):
    broken = make_failing_projection(5, name="broken")
    ledger.register(broken)
    ledger.register(ByType)
    send_emails(ledger, 10)
    ledger.work(drain=True)
    error = 'projection "broken" halted at position 5 (intent-recorded): ZeroDivisionError: no good.'
    assert get_view_state(db, "broken") == (1, 4, error)
    assert get_counts(ledger, broken, catch_up=False) == {"intent-recorded": 4}
    assert (len(provider.keys), len(list(ledger.list(status="sent-to-provider")))) == (10, 10)
    assert get_counts(ledger, catch_up=False) == count_log_events(ledger)
    with pytest.raises(ProjectionHalted) as halt:
        ledger.rows(broken)
    assert (halt.value.position, type(halt.value.__cause__)) == (5, ZeroDivisionError)


def test_fixed_projection_resumes_from_the_halted_position(ledger, open_ledger, db):
    send_emails(ledger, 10)
    with pytest.raises(ProjectionHalted):
        ledger.rows(make_failing_projection(5))
    assert (get_counts(open_ledger()), get_view_state(db, "by_type")) == ({"intent-recorded": 10}, (1, 10, None))


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (
            {"apply": lambda self, row, recorded: setattr(row, "events", 2**63 if recorded.position > 2 else 1)},
            "events: ",
        ),
        (
            {"apply": lambda self, row, recorded: setattr(row, "events", "3" if recorded.position > 2 else 1)},
            "events: ",
        ),
        ({"key": lambda self, recorded: "\ud83d" if recorded.position == 3 else "fine"}, "key: "),
        ({"key": lambda self, recorded: recorded.intent.channel}, "not an event of a delivery"),
    ],
)
def test_invalid_value_key_or_intent_access_halts_at_the_causing_event(ledger, members, cause):
    send_emails(ledger, 2)
    ledger.pause("email")
    send_emails(ledger, 2, "later")
    with pytest.raises(ProjectionHalted, match=rf"position 3 \(channel-paused\).*{cause}"):
        ledger.rows(make_projection(**members))


def test_rows_and_position_commit_atomically(ledger, db):
    send_emails(ledger, 3)
    get_counts(ledger)
    with open_raw_connection(db) as connection:
        connection.execute("CREATE UNIQUE INDEX rejects_the_next_batch ON sendbook_projection_by_type (events)")
    ledger.cancel_all(status="queued")
    with pytest.raises(ProjectionHalted, match="position 6"):
        get_counts(ledger)
    assert get_view_state(db, "by_type").position == 5
    assert get_counts(ledger, catch_up=False) == {"intent-recorded": 3, "cancelled": 2}


def test_each_supported_field_type_round_trips(ledger):
    @dataclass
    class AllFieldTypes:
        order: int = -(2**63)
        ratio: float = 0.1 + 0.2
        flag: bool = True
        text: str = "'; {x} $1 ☃"
        day: date = date(2027, 1, 31)
        at: datetime | None = field(default_factory=lambda: datetime(2027, 1, 31, 9, 0, 0, 1, UTC))
        unset: float | None = None

    send_emails(ledger, 1)
    projection = make_projection(
        row=AllFieldTypes, key=lambda self, recorded: "", apply=lambda self, row, recorded: None
    )
    assert list(ledger.rows(projection)) == [("", AllFieldTypes())]


def test_rows_are_paginated_in_key_order_and_deleted_when_keep_is_false(ledger):
    def apply(self, row, recorded):
        row.events += 1 if isinstance(recorded.event, IntentRecorded) else -1

    open_deliveries = make_projection(
        follows=(IntentRecorded, Acknowledged),
        key=lambda self, recorded: recorded.id,
        apply=apply,
        keep=lambda self, row: row.events > 0,
    )
    ids = sorted(sent.id for sent in send_emails(ledger, 1100))
    assert list(get_counts(ledger, open_deliveries)) == ids
    ledger.work(drain=True)
    assert get_counts(ledger, open_deliveries) == {}


def test_old_version_serves_during_the_build_and_is_rejected_after_the_swap(ledger, open_ledger, db):
    counts_during_build = []

    def count_twice(self, row, recorded):
        row.events += 2
        if recorded.position == 300:
            counts_during_build.append(get_counts(ledger))

    send_emails(ledger, 300)
    get_counts(ledger)
    assert get_counts(open_ledger(), make_projection(version=2, apply=count_twice)) == {"intent-recorded": 600}
    assert counts_during_build == [{"intent-recorded": 300}]
    ledger.work(drain=True)
    assert get_view_state(db, "by_type") == (2, 300, None)
    with pytest.raises(StoreError, match="newer code"):
        get_counts(ledger)
    ledger.rebuild("by_type")
    assert get_counts(ledger) == count_log_events(ledger)


def test_raising_new_version_never_replaces_the_old_version(ledger, open_ledger, db):
    send_emails(ledger, 10)
    get_counts(ledger)
    newer_ledger = open_ledger()
    newer_ledger.register(make_failing_projection(5, version=2))
    newer_ledger.register(make_projection(name="other"))
    with pytest.raises(ProjectionHalted):
        newer_ledger.rebuild()
    assert "position 5" in get_view_state(db, "by_type (next)").error
    assert (get_counts(ledger), get_view_state(db, "other")) == ({"intent-recorded": 10}, (1, 10, None))


def test_changed_row_class_with_the_same_version_suggests_a_version_increase(ledger, open_ledger):
    get_counts(ledger)
    send_emails(ledger, 2)
    extended_row = make_dataclass("ExtendedRow", [("events", int, 0), ("more", int, 0)])
    with pytest.raises(ProjectionHalted, match="raise its version"):
        open_ledger().rows(make_projection(row=extended_row))


def test_rebuild_command_rebuilds_a_projection_from_the_settings(ledger, db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "custom_views.py").write_text("from tests.projections.samples import ByType")
    (tmp_path / "sendbook.toml").write_text('projections = ["custom_views:ByType"]')
    send_emails(ledger, 3)
    assert (main(["rebuild", "by_type", "--db", db]), get_view_state(db, "by_type")) == (0, (1, 3, None))


@pytest.mark.parametrize(
    ("projection", "cause"),
    [
        (dict, "not a subclass"),
        (make_projection(name="x; DROP"), "name must"),
        (make_projection(name="deliveries"), "built-in"),
        (make_projection(), "no higher version"),
        (make_projection(name="a", version=0), "version must"),
        (make_projection(name="a", follows=Acknowledged), "follows must"),
        (make_projection(name="a", row=dict), "dataclass"),
        (make_projection(name="a", row=make_dataclass("Row", [("n", int)])), "needs a default"),
        (make_projection(name="a", row=make_dataclass("Row", [("n", bytes, b"")])), "must be int"),
    ],
)
def test_register_rejects_an_invalid_projection_class(tmp_path, projection, cause):
    with Ledger(tmp_path / "sendbook.db") as ledger:
        ledger.register(ByType)
        with pytest.raises(ConfigError, match=cause):
            ledger.register(projection)


def test_import_error_names_the_projection_and_does_not_block_built_in_views(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    with Ledger(tmp_path / "sendbook.db", {"projections": ["no_such_module:View"]}) as ledger:
        assert ledger.rebuild("deliveries").views == ["deliveries"]
        with pytest.raises(ConfigError, match="no_such_module:View"):
            ledger.work(drain=True)
    with Ledger(tmp_path / "sendbook.db") as ledger, pytest.raises(InvalidInput, match='Did you mean "deliveries"'):
        ledger.rebuild("delivries")


def test_blocked_projection_does_not_delay_the_inbox(db, open_live, provider):
    is_blocked, is_released = threading.Event(), threading.Event()

    def apply(self, row, recorded):
        is_blocked.set()
        is_released.wait()

    ledger = open_live(channels={"email": provider.make_channel()})
    ledger.register(make_projection(apply=apply))
    ledger.send(make_mail("direct"))
    with run_worker(ledger):
        try:
            wait_until(is_blocked.is_set)
            with open_raw_connection(db) as connection:
                ledger.send(make_mail("transactional"), connection=connection)
                connection.commit()
            wait_until(lambda: "transactional" in provider.keys)
        finally:
            is_released.set()
