"""Views apply this process's appends from the append cache, without reading them from the log."""

from sendbook import Ledger, Outcome
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS
from sendbook.ledger.store.append_cache import CachedAppend
from sendbook.ledger.store.rows import LogRow
from sendbook.ledger.store.write_set import AppendResult
from sendbook.projections.engine import runner
from sendbook.projections.engine.runner import EVENT_BATCH_SIZE
from sendbook.projections.views.deliveries import DeliveriesView
from sendbook.worker.maintenance import MaintenanceRunner
from tests.support.internals import build_maintenance_tasks, get_store, get_view_runner


def get_view_lag(ledger):
    """Return the number of events that the furthest-behind view has not applied."""
    min_position = min(position for _, position in get_view_runner(ledger).get_positions().values())
    return get_store(ledger).recorder.get_head_position() - min_position


def send_and_advance_views(ledger, count):
    ledger.send_many({"key": str(number), "channel": "email", "body": "x"} for number in range(count))
    ledger.holds()


def test_views_built_from_the_cache_equal_views_built_from_the_log(ledger, provider, clock, monkeypatch):
    ledger.holds()
    cache = get_store(ledger).append_cache
    popped_appends, pop_appends = [], cache.pop_appends

    def record_popped_appends(after, event_limit):
        appends = pop_appends(after, event_limit)
        popped_appends.extend(appends)
        return appends

    monkeypatch.setattr(cache, "pop_appends", record_popped_appends)
    provider.script_outcomes("3", Outcome.transient("503"), Outcome.accepted("id-3"))
    provider.script_outcomes("4", Outcome.invalid_address("550", "no such user"))

    ledger.send_many(
        {"key": str(n), "channel": "email", "to": f"{n}@example.com", "tenant": f"t{n % 3}", "body": "x"}
        for n in range(MAX_BATCH_ITEMS)
    )
    for _ in range(2):
        ledger.work(drain=True)
        clock.advance("1m")

    assert sum(len(append.events) for append in popped_appends) >= 4 * MAX_BATCH_ITEMS
    assert ledger.verify().problems == []
    assert [delivery.key for delivery in ledger.list(to="7@example.com")] == ["7"]


def test_one_run_of_the_views_task_applies_all_cached_appends(ledger):
    send_and_advance_views(ledger, 2 * MAX_BATCH_ITEMS)
    while claims := ledger.claim("email", MAX_BATCH_ITEMS):
        ledger.report_many((claim, Outcome.accepted()) for claim in claims)
    assert get_view_lag(ledger) > EVENT_BATCH_SIZE

    next(task for task in build_maintenance_tasks(ledger) if task.name == "views").run_once()

    assert get_view_lag(ledger) == 0


def test_busy_sqlite_worker_advances_views_between_dispatch_cycles(tmp_path, provider, monkeypatch):
    monkeypatch.setattr(MaintenanceRunner, "run", lambda self: None)
    monkeypatch.setattr(MaintenanceRunner, "drain_tasks", lambda self, stop: None)
    with Ledger(tmp_path / "busy.db", channels={"email": provider.make_channel(concurrency=256)}) as ledger:
        send_and_advance_views(ledger, 3 * MAX_BATCH_ITEMS)

        assert ledger.work(drain=True).attempts == 3 * MAX_BATCH_ITEMS

        assert get_view_lag(ledger) < 2 * 3 * MAX_BATCH_ITEMS
        assert ledger.verify().problems == []


def test_cached_append_that_is_missing_from_the_log_is_not_applied(ledger):
    send_and_advance_views(ledger, 1)
    head = get_store(ledger).recorder.get_head_position()
    lost_append = CachedAppend(
        AppendResult(head, 0), [None], LogRow(-1, 1, 0, 2, b"id", "attempt-started", b""), [], {}
    )
    get_store(ledger).append_cache.add_append(lost_append)

    get_view_runner(ledger).apply_cached_appends()

    assert get_view_lag(ledger) == 0


def test_apply_cached_appends_does_not_wait_for_a_rebuild(ledger, monkeypatch):
    send_and_advance_views(ledger, 100)
    [claim] = ledger.claim("email")
    monkeypatch.setattr(DeliveriesView, "version", DeliveriesView.version + 1)
    monkeypatch.setattr(runner, "EVENT_BATCH_SIZE", 2)

    get_view_runner(ledger).apply_cached_appends()

    version, _ = get_view_runner(ledger).get_positions()["deliveries"]
    assert version < DeliveriesView.version
    assert [delivery.id for delivery in ledger.list(status="sending")] == [claim.message.id]
    version, _ = get_view_runner(ledger).get_positions()["deliveries"]
    assert version == DeliveriesView.version
