from tests.support.internals import get_store


def test_rows_with_equal_due_time_are_promoted_in_log_order(ledger):
    scheduled_fields = {"channel": "email", "body": "b", "send_at": "2999-01-01T00:00Z"}
    ledger.send_many({"key": key, **scheduled_fields} for key in "abc")
    database = get_store(ledger).database
    [(first_position, due_at)] = database.fetch_rows("SELECT min(first_position), min(wake_at) FROM sendbook_schedule")
    # On PostgreSQL, updating the first row moves it after the others in physical order.
    update = "UPDATE sendbook_schedule SET wake_at = wake_at + $1 WHERE first_position = $2"
    for delta_ms in (1, -1):
        database.execute_write(update, delta_ms, first_position)

    assert get_store(ledger).schedule.promote_due_rows(due_at, 1) == (1, [], False)

    assert database.fetch_rows("SELECT first_position FROM sendbook_schedule WHERE ready") == [(first_position,)]
