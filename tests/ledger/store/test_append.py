import itertools
import os

import pytest

from sendbook import StoreError
from sendbook.ledger.store.rows import ContentRow, LogRow
from sendbook.ledger.store.write_set import WriteSet
from tests.support.internals import get_backend_name, get_store
from tests.support.waiting import run_concurrently


def make_new_stream(stream_id=None, event_count=1, data=b"{}", **fields):
    stream_id = stream_id or os.urandom(16)
    rows = [LogRow(-version, -1, 0, version, stream_id, "t", data) for version in range(1, event_count + 1)]
    return WriteSet(expected_absent=[stream_id], events=rows, **fields)


def make_next_event(stream_id, first_position, version):
    row = LogRow(-1, first_position, 0, version + 1, stream_id, "t", b"{}")
    return WriteSet(expected_versions={first_position: version}, events=[row])


@pytest.fixture
def append(store):
    return store.recorder.append_write_set


@pytest.mark.parametrize(
    "sql",
    ["UPDATE sendbook_log SET type = 'x'", "DELETE FROM sendbook_log WHERE position = 1", "TRUNCATE sendbook_log"],
)
def test_database_rejects_changes_to_the_log(store, append, sql):
    append(make_new_stream())
    rows_before = store.recorder.select_page(0, 10)
    if get_backend_name(store.database) == "sqlite":
        sql = sql.replace("TRUNCATE", "DELETE FROM")
    with pytest.raises(StoreError, match="append-only") as raised:
        store.database.execute_write(sql)
    assert not raised.value.retryable
    assert store.recorder.select_page(0, 10) == rows_before


def test_event_bytes_are_stored_unchanged(store, append):
    data = bytes(range(256)) * 3
    append(make_new_stream(data=data))
    assert store.recorder.select_page(0, 1)[0].data == data


def test_reader_sees_each_event_once_in_order_during_concurrent_appends(store, append):
    writer_count, append_count, event_count = 6, 20, 3

    def write_or_read(index):
        if index < writer_count:
            return [append(make_new_stream(event_count=event_count)).previous_head for _ in range(append_count)]
        rows = []
        while len(rows) < writer_count * append_count * event_count:
            rows += store.recorder.select_page(len(rows), 50)
        return rows

    *previous_heads, rows = run_concurrently(writer_count + 1, write_or_read)
    assert [row.position for row in rows] == list(range(1, len(rows) + 1))
    assert sorted(itertools.chain(*previous_heads)) == list(range(0, len(rows), event_count))
    assert [row.recorded_at_ms for row in rows] == sorted(row.recorded_at_ms for row in rows)
    assert [row.version for row in rows] == [1, 2, 3] * (writer_count * append_count), "appends were interleaved"


def test_recording_time_does_not_decrease_when_the_clock_steps_back(store, append):
    store.database.clock = lambda: 2000.0
    append(make_new_stream())
    store.database.clock = lambda: 1000.0
    assert append(make_new_stream()).recorded_at_ms == 2_000_000


def test_failed_append_leaves_no_rows_and_no_gap(store, append):
    with pytest.raises(StoreError):
        append(make_new_stream(content=[ContentRow(-1, b"data"), ContentRow(-1, b"duplicate position")]))
    assert append(make_new_stream()).previous_head == 0
    assert store.content.select_personal_data_blobs([1]) == {}


def test_append_conflicts_if_an_expected_absent_stream_exists(store, append):
    other_id, write_set = os.urandom(16), make_new_stream(content=[ContentRow(-1, b"data")])
    write_set.expected_absent.append(other_id)
    append(make_new_stream(other_id))
    assert append(write_set) is None
    assert (store.recorder.get_head_position(), store.content.select_personal_data_blobs([2])) == (1, {})


def test_append_conflicts_if_a_stream_that_was_only_read_has_a_new_version(append):
    other_id = os.urandom(16)
    append(make_new_stream(other_id))
    assert append(make_new_stream(expected_versions={1: 1}))
    assert append(make_next_event(other_id, 1, 1))
    assert append(make_new_stream(expected_versions={1: 1})) is None


def test_exactly_one_of_two_mutually_exclusive_appends_commits(append):
    for _ in range(15):
        stream_ids = [os.urandom(16), os.urandom(16)]
        write_sets = [make_new_stream(stream_id) for stream_id in stream_ids]
        for write_set, other_id in zip(write_sets, reversed(stream_ids), strict=True):
            write_set.expected_absent.append(other_id)
        assert run_concurrently(2, lambda index, write_sets=write_sets: append(write_sets[index])).count(None) == 1


def test_append_conflicts_if_its_lease_has_another_owner(ledger):
    ledger.send(key="k", channel="email", body="b")
    [claim] = ledger.claim("email")
    append = get_store(ledger).recorder.append_write_set
    assert append(make_new_stream(expected_leases={claim.first_position: claim.owner + 1})) is None
    assert append(make_new_stream(expected_leases={claim.first_position: claim.owner}))


def test_stream_and_version_are_unique_without_any_check(store, append):
    stream_id = os.urandom(16)
    append(make_new_stream(stream_id))
    for first_position in (-1, 1):
        with pytest.raises(StoreError):
            append(WriteSet(events=[LogRow(-1, first_position, 0, 1, stream_id, "t", b"{}")]))
    assert store.recorder.get_head_position() == 1


def test_nested_transactions_roll_back_together(store, append):
    with pytest.raises(KeyboardInterrupt), store.database.transaction():
        with store.database.transaction():
            append(make_new_stream())
        raise KeyboardInterrupt
    assert append(make_new_stream()).previous_head == 0
