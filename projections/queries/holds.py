"""Reads the active holds on channels and destinations."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple, Protocol

from pydantic import BaseModel

from sendbook.ledger.domain.flow_control import ALL_CHANNELS
from sendbook.ledger.domain.notification import InputModel, Label
from sendbook.ledger.domain.times import to_datetime
from sendbook.ledger.store.moved_flag import is_ledger_moved
from sendbook.ledger.store.queue_lag import compute_queue_lag
from sendbook.ledger.store.rows import to_named_rows
from sendbook.ledger.store.store import Store
from sendbook.projections.queries import destinations
from sendbook.projections.queries.counters import get_status_totals
from sendbook.projections.views.delivery_details import EXPIRED
from sendbook.projections.views.holds import HoldKind

_SELECT_HOLDS = "SELECT kind, channel, since, destination, probe_at, position FROM sendbook_holds"
_COUNT_EXPIRED = f"""SELECT count(*) FROM sendbook_failures f CROSS JOIN sendbook_deliveries d
    WHERE f.channel = $1 AND f.outcome = '{EXPIRED}' AND f.failed_at >= $2 AND d.first_position = f.first_position
    AND coalesce(d.cause, '') = 'expired' AND ($3 = '' OR coalesce(d.tenant, '') = $3)"""
# Only a worker records an expiry.
_COUNT_PAST_EXPIRY = """SELECT count(*) FROM sendbook_schedule s CROSS JOIN sendbook_deliveries d
    WHERE s.wake_at <= $4 AND s.expires_at <= $4 AND s.expires_at >= $2 AND s.owner IS NULL
    AND coalesce((SELECT expires_at FROM sendbook_fallback_steps f WHERE f.first_position = s.first_position), 0) <= $4
    AND d.first_position = s.first_position AND coalesce(d.channel, '') = $1
    AND ($3 = '' OR coalesce(d.tenant, '') = $3)"""


class Hold(BaseModel, defer_build=True):
    """A pause, an open circuit breaker or a missing worker, since `at`. `channel` is "*" for all channels.

    A destination's breaker has the digest `destination`, its `tenant`, and its `destination_name` until that is erased.
    Any other hold has `expired`, the number of deliveries that have expired under it. `moved` marks the pause
    of a ledger that was moved to another database: it can't be lifted, and that ledger knows of no expiry.
    `is_probe_due` means that `next_probe_at` has passed, so the next attempt is the probe.
    """

    kind: HoldKind
    channel: str
    destination: str | None
    destination_name: str | None = None
    tenant: str | None = None
    at: datetime
    next_probe_at: datetime | None
    is_probe_due: bool = False
    expired: int | None = None
    moved: bool = False
    actor: str | None
    reason: str | None


class HoldsQuery(InputModel):
    tenant: Label | None = None
    masked: bool = False


class HoldRow(NamedTuple):
    """`position` is that of the hold's last event, or None if no event records the hold."""

    kind: HoldKind
    channel: str
    since_ms: int
    destination: str = ""
    probe_at_ms: int | None = None
    position: int | None = None


class _HasDestinations(Protocol):
    @property
    def get_destination(self) -> destinations.DestinationResolver: ...


def list_holds(store: Store, query: HoldsQuery, policies: Mapping[str, _HasDestinations]) -> list[Hold]:
    """Return the holds on whole channels, and then those on destinations.

    A tenant gets those on its own destinations and on the channels that it has used, with no actor or reason.
    """
    return list_holds_on_channels(store, query) + _list_destination_holds(store, query, policies)


def list_holds_on_channels(store: Store, query: HoldsQuery) -> list[Hold]:
    now_ms, used_channels = store.database.get_time_ms(), get_status_totals(store, query.tenant).keys()
    rows = select_channel_hold_rows(store)
    rows += _find_unrecorded_worker_holds(store, rows, now_ms, query.tenant)
    if query.tenant:
        rows = [row for row in rows if row.channel == ALL_CHANNELS or row.channel in used_channels]
    positions = [] if query.tenant else [row.position for row in rows if row.kind == "pause" and row.position]
    events = {row.position: store.mapper.to_domain_event(row).event for row in store.recorder.select_at(positions)}
    personal_data = {} if query.masked else store.content.load_personal_data_at(positions)
    holds, is_moved = [], is_ledger_moved(store.database)
    for row in rows:
        actor = getattr(events.get(row.position or 0), "actor", None)
        hold = _build_hold(row, now_ms, actor=actor, reason=personal_data.get(row.position or 0, {}).get("reason"))
        if is_moved:
            hold.moved = row.channel == ALL_CHANNELS
        else:
            channels = used_channels if row.channel == ALL_CHANNELS else [row.channel]
            hold.expired = sum(count_expired(store, name, row.since_ms, now_ms, query.tenant) for name in channels)
        holds.append(hold)
    return holds


def select_channel_hold_rows(store: Store) -> list[HoldRow]:
    """Return the recorded holds on whole channels. The cost does not depend on the number of destinations' breakers."""
    sql = f"{_SELECT_HOLDS} WHERE destination = '' ORDER BY first_position + 0"
    return to_named_rows(HoldRow, store.database.fetch_rows(sql))


def get_pause_times(store: Store) -> dict[str, int]:
    """Return the start of each pause by its channel, which may be "*"."""
    return {row.channel: row.since_ms for row in select_channel_hold_rows(store) if row.kind == "pause"}


def count_destination_breakers(store: Store) -> dict[str, int]:
    """Return the number of open breakers of destinations, for each channel that has any."""
    sql = "SELECT channel, count(*) FROM sendbook_holds WHERE destination > '' GROUP BY channel ORDER BY channel"
    return dict(store.database.fetch_rows(sql))


def count_expired(store: Store, channel: str, since_ms: int, now_ms: int, tenant: str | None = None) -> int:
    """Return the number of deliveries that have expired since `since_ms`, whether or not a worker has recorded it."""
    params = (channel, since_ms, tenant or "")
    [(recorded_count,)] = store.database.fetch_rows(_COUNT_EXPIRED, *params)
    [(unrecorded_count,)] = store.database.fetch_rows(_COUNT_PAST_EXPIRY, *params, now_ms)
    return int(recorded_count + unrecorded_count)


def has_holds(store: Store) -> bool:
    """Return True if any channel has a recorded hold or has reached its rate limit."""
    limited_channels = store.rate_limiter.get_limited_channels(store.database.get_time_ms())
    return bool(limited_channels or store.database.fetch_rows("SELECT 1 FROM sendbook_holds LIMIT 1"))


def _find_unrecorded_worker_holds(
    store: Store, recorded_rows: list[HoldRow], now_ms: int, tenant: str | None
) -> list[HoldRow]:
    """Return a hold for each channel with due deliveries and no worker. Only a running worker could record that."""
    skipped_channels = {row.channel for row in recorded_rows if row.kind != "breaker"}
    if ALL_CHANNELS in skipped_channels:
        return []
    workers = store.worker_registry.list_live_workers(now_ms)
    skipped_channels.update(*workers.values())
    lags_ms = compute_queue_lag(store, now_ms, tenant)
    rows = [HoldRow("worker", name, now_ms - lags_ms[name]) for name in sorted(lags_ms.keys() - skipped_channels)]
    if not (workers or tenant or store.inbox.is_empty()):
        rows.append(HoldRow("worker", ALL_CHANNELS, now_ms))
    return rows


def _list_destination_holds(store: Store, query: HoldsQuery, policies: Mapping[str, _HasDestinations]) -> list[Hold]:
    sql = f"{_SELECT_HOLDS} WHERE destination > '' ORDER BY first_position"
    rows = to_named_rows(HoldRow, store.database.fetch_rows(sql))
    now_ms = store.database.get_time_ms()
    if query.masked and not query.tenant:
        return [_build_hold(row, now_ms) for row in rows]
    tenants = destinations.find_destination_tenants(store, [row.destination for row in rows])
    rows = [row for row in rows if query.tenant in (None, tenants[row.destination])]
    addresses = destinations.load_destination_addresses(
        store, [] if query.masked else [row.destination for row in rows]
    )
    holds = []
    for row in rows:
        name, tenant = None, tenants[row.destination]
        if address := addresses.get(row.destination):
            resolver = policies[row.channel].get_destination if row.channel in policies else None
            name, tenant = destinations.identify_destination(store, row.destination, tenant, address, resolver)
        holds.append(_build_hold(row, now_ms, destination_name=name, tenant=tenant))
    return holds


def _build_hold(
    row: HoldRow,
    now_ms: int,
    *,
    actor: str | None = None,
    reason: str | None = None,
    destination_name: str | None = None,
    tenant: str | None = None,
) -> Hold:
    return Hold(
        kind=row.kind,
        channel=row.channel,
        destination=row.destination or None,
        destination_name=destination_name,
        tenant=tenant,
        at=to_datetime(row.since_ms),
        next_probe_at=None if row.probe_at_ms is None else to_datetime(row.probe_at_ms),
        is_probe_due=row.probe_at_ms is not None and row.probe_at_ms <= now_ms,
        actor=actor,
        reason=reason,
    )
