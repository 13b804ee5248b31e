"""The checks of `sendbook doctor`. A problem requires action. A notice describes a state that may be intended."""

from collections.abc import Iterator
from time import monotonic
from typing import Literal

from pydantic import BaseModel

from sendbook.commands.migrate import format_grant_step, list_keys_without_grants
from sendbook.ledger.domain.errors import SendbookError
from sendbook.ledger.domain.times import format_duration
from sendbook.ledger.store.moved_flag import is_ledger_moved
from sendbook.ledger.store.queue_lag import compute_queue_lag
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.queries.alerts import AlertThresholds, count_isolated_failures, evaluate_alerts
from sendbook.projections.queries.holds import HoldsQuery, count_destination_breakers, list_holds_on_channels
from sendbook.projections.queries.view_progress import list_view_progress

Severity = Literal["problem", "notice"]
_CATCH_UP_TIMEOUT_SECONDS = 5
_MAX_VIEW_LAG_MS = 60_000
_MAX_SNAPSHOT_AGE_SECONDS = 300
_MAX_REJECTED_ROW_COUNT = 1000


class Finding(BaseModel, frozen=True, defer_build=True):
    """`subject` is the channel or view that the finding concerns."""

    check: str
    severity: Severity
    subject: str | None = None
    text: str


class Diagnosis(BaseModel, frozen=True, defer_build=True):
    ok: bool
    workers: int
    findings: list[Finding]


def run_diagnostics(
    store: Store, view_runner: ViewRunner, thresholds: AlertThresholds, alert_settings_error: str | None
) -> Diagnosis:
    """Run every check, and return the findings with the problems first."""
    findings = list(_check_alerts_and_holds(store, view_runner, thresholds))
    now_ms = store.database.get_time_ms()
    workers = store.worker_registry.list_live_workers(now_ms)
    findings += _check_view_progress(store, now_ms, "problem" if workers else "notice")
    findings += (
        _check_moved_ledger(store) if is_ledger_moved(store.database) else _check_workers(store, now_ms, workers)
    )
    findings += _check_rejected_inbox_rows(store)
    if key_names := list_keys_without_grants(store.database):
        findings.append(Finding(check="keys", severity="problem", text=format_grant_step(key_names)))
    findings += find_old_snapshots(store, _MAX_SNAPSHOT_AGE_SECONDS)
    if alert_settings_error:
        findings.append(Finding(check="alert-settings", severity="problem", text=alert_settings_error))
    findings.sort(key=lambda finding: finding.severity != "problem")
    is_ok = all(finding.severity != "problem" for finding in findings)
    return Diagnosis(ok=is_ok, workers=len(workers), findings=findings)


def _check_alerts_and_holds(store: Store, view_runner: ViewRunner, thresholds: AlertThresholds) -> Iterator[Finding]:
    """Advance the views, and report the alerts, open circuit breakers and pauses that they show."""
    head_position, deadline = store.recorder.get_head_position(), monotonic() + _CATCH_UP_TIMEOUT_SECONDS
    try:
        while view_runner.apply_next_batch(head_position):
            if monotonic() > deadline:
                text = "The views are far behind the log, so the alerts were not checked. `sendbook stats` catches up."
                yield Finding(check="stalled-view", severity="problem", text=text)
                return
        findings = [*_check_alerts(store, thresholds), *_check_holds(store)]
    except SendbookError as error:
        text = f"The views can't be brought up to date: {error} `sendbook rebuild` rebuilds them."
        yield Finding(check="failed-view", severity="problem", text=text)
        return
    yield from findings


def _check_alerts(store: Store, thresholds: AlertThresholds) -> Iterator[Finding]:
    for alert in evaluate_alerts(store, thresholds):
        if alert.kind != "no-worker":  # `_check_workers` reports that once for all channels.
            yield Finding(check=alert.kind, severity="problem", subject=alert.channel, text=alert.text)
    for channel, count in count_isolated_failures(store, thresholds).items():
        text = (
            f"{channel}: {count:,} failures in the last {format_duration(thresholds.window_ms)} do not count against"
            " the channel, as they are confined to particular recipients or destinations, or to one tenant's."
        )
        yield Finding(check="isolated-failures", severity="notice", subject=channel, text=text)


def _check_holds(store: Store) -> Iterator[Finding]:
    for hold in list_holds_on_channels(store, HoldsQuery(masked=True)):
        if hold.kind == "breaker":
            text = f"{hold.channel}: a circuit breaker is open, and holds deliveries until a probe succeeds."
            yield Finding(check="breaker", severity="notice", subject=hold.channel, text=text)
        elif hold.kind == "pause" and not hold.moved:
            text = f"{hold.channel}: paused by {hold.actor} since {hold.at:%Y-%m-%d %H:%M}Z."
            yield Finding(check="pause", severity="notice", subject=hold.channel, text=text)
    for channel, count in count_destination_breakers(store).items():
        subject = "1 destination has" if count == 1 else f"{count:,} destinations have"
        text = f"{channel}: {subject} an open circuit breaker. Others are not affected. `sendbook holds` lists them."
        yield Finding(check="destination-breaker", severity="notice", subject=channel, text=text)


def _check_view_progress(store: Store, now_ms: int, lag_severity: Severity) -> Iterator[Finding]:
    """Report the views that have failed, and those that lag, which get `lag_severity`."""
    for name, position, error, next_event_at_ms in list_view_progress(store):
        if error:
            text = f'The view "{name}" has stopped after position {position}: {error}'
            yield Finding(check="failed-view", severity="problem", subject=name, text=text)
        elif next_event_at_ms is not None and (lag_ms := now_ms - next_event_at_ms) > _MAX_VIEW_LAG_MS:
            text = f'The view "{name}" is {format_duration(lag_ms)} behind the log, at position {position}.'
            yield Finding(check="stalled-view", severity=lag_severity, subject=name, text=text)


def _check_workers(store: Store, now_ms: int, workers: dict[int, list[str]]) -> Iterator[Finding]:
    if not workers:
        has_work = not store.schedule.is_empty() or not store.inbox.is_empty()
        state = "deliveries are waiting. Start one with `sendbook work`" if has_work else "nothing is waiting for one"
        text = f"No worker is running, and {state}."
        yield Finding(check="no-worker", severity="problem" if has_work else "notice", text=text)
        return
    served_channels = {channel for channels in workers.values() for channel in channels}
    for channel in sorted(compute_queue_lag(store, now_ms).keys() - served_channels):
        text = f"{channel}: deliveries are due, and no running worker or sender serves this channel."
        yield Finding(check="unserved-channel", severity="problem", subject=channel, text=text)


def _check_moved_ledger(store: Store) -> Iterator[Finding]:
    text = "This ledger was moved to another database, and sends nothing. Use that one as db."
    yield Finding(check="moved", severity="problem", text=text)
    if row_count := store.inbox.count_uncopied():
        text = (
            f"Inbox rows that arrived after the move and will never be sent: {row_count:,}. They are the rows of"
            " sendbook_inbox whose `refusal` and `restored_since_ms` are NULL. Insert them into the new database."
        )
        yield Finding(check="uncopied-rows", severity="problem", text=text)


def _check_rejected_inbox_rows(store: Store) -> Iterator[Finding]:
    if row_count := store.inbox.count_rejected(_MAX_REJECTED_ROW_COUNT):
        text = (
            f"Inbox rows set aside and never sent: {row_count}{' or more' * (row_count == _MAX_REJECTED_ROW_COUNT)}."
            " Each row of sendbook_inbox has its reason in `refusal`. Fix or delete them."
        )
        yield Finding(check="set-aside", severity="problem", text=text)


def find_old_snapshots(store: Store, older_than_seconds: float) -> Iterator[Finding]:
    for holder, transaction_count in store.database.find_old_snapshots(older_than_seconds):
        text = (
            f"{holder} holds a snapshot from {transaction_count} transactions ago. Until it ends, PostgreSQL can't"
            " vacuum the schedule, and claims slow down."
        )
        yield Finding(check="old-snapshot", severity="problem", text=text)
