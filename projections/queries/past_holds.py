"""Reproduces the holds that are not in the log, ordering and rate limits, as they were when a preview ran."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import NamedTuple, Self

from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.store.ordering import compute_memberships
from sendbook.ledger.store.schedule import build_schedule_row
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.counters import get_status_totals
from sendbook.projections.queries.search import SearchQuery
from sendbook.projections.queries.search_plan import HOLD_DEPENDENT_STATUSES, PAGE_SIZE

_TOKEN = re.compile(r"([0-9]{1,18})(?:\.([0-9]{1,15})((?:\.[0-9a-f]{12})*))?")


class SelectionPoint(NamedTuple):
    """A log position. For a status that depends on holds, also the time and the channels that were rate-limited."""

    position: int
    time_ms: int | None = None
    limited_channels: tuple[str, ...] = ()

    @classmethod
    def from_current_state(cls, store: Store, query: SearchQuery) -> Self:
        """Requires up-to-date views."""
        position, now_ms = store.recorder.get_head_position(), store.database.get_time_ms()
        if query.status not in HOLD_DEPENDENT_STATUSES:
            return cls(position)
        limited_channels = store.rate_limiter.get_limited_channels(now_ms).keys()
        return cls(position, now_ms, tuple(limited_channels & get_status_totals(store, query.tenant).keys()))

    @classmethod
    def from_token(cls, store: Store, query: SearchQuery, token: object) -> Self:
        """Raise InvalidInput unless `token` is the result of `to_token` for the status of `query`."""
        match = _TOKEN.fullmatch(token) if isinstance(token, str) else None
        is_in_log = match and int(match[1]) <= store.recorder.get_head_position()
        if not (match and is_in_log) or bool(match[2]) != (query.status in HOLD_DEPENDENT_STATUSES):
            raise InvalidInput(
                f"position: {quote_value(str(token))} is not valid here. Pass the string that a preview with the same"
                " filters returned."
            )
        if not match[2]:
            return cls(int(match[1]))
        digests, channels = match[3].split("."), get_status_totals(store, query.tenant)
        limited_channels = tuple(name for name in channels if _compute_channel_digest(store, name) in digests)
        return cls(int(match[1]), int(match[2]), limited_channels)

    def to_token(self, store: Store) -> str:
        """Channels appear as digests, because a tenant's key must not learn their names."""
        digests = sorted(_compute_channel_digest(store, channel) for channel in self.limited_channels)
        return ".".join(map(str, [self.position] if self.time_ms is None else [self.position, self.time_ms, *digests]))


def _compute_channel_digest(store: Store, channel: str) -> str:
    return store.id_factory.compute_digest("limited-channel", channel)[:6].hex()


class GroupMember(NamedTuple):
    """An open delivery with an ordering key. Within a group, the lowest tuple is the head."""

    group: bytes
    is_unstarted: bool
    sequence: int
    due_at: int
    first_position: int
    is_leased: bool = False


def select_group_members(store: Store, position: int) -> list[GroupMember]:
    """Return the current members of all ordering groups that were recorded by `position`."""
    sql = """SELECT ordering_group, NOT started, sequence, due_at, first_position, owner IS NOT NULL
        FROM sendbook_schedule WHERE ordering_group IS NOT NULL AND first_position + 0 <= $1"""
    return list(map(GroupMember._make, store.database.fetch_rows(sql, position)))


def find_blocked_at(
    store: Store, query: SearchQuery, position: int, current_members: list[GroupMember], changed: set[int]
) -> set[int]:
    """Return the first positions that waited for an earlier message at `position`.

    `changed` has the streams with an event after `position`, and must have been read after `current_members`.
    """
    groups = defaultdict(list)
    # A leased row does not show whether its attempt has started.
    replayed = changed | {member.first_position for member in current_members if member.is_leased}
    unchanged_members = (member for member in current_members if member.first_position not in replayed)
    for member in (*unchanged_members, *_iter_past_members(store, query, replayed, position)):
        groups[member.group].append(member)
    return {member.first_position for members in groups.values() for member in sorted(members)[1:]}


def _iter_past_members(
    store: Store, query: SearchQuery, first_positions: Iterable[int], position: int
) -> Iterator[GroupMember]:
    for page in batched(first_positions, PAGE_SIZE, strict=False):
        deliveries = [
            delivery
            for delivery in store.repository.get_deliveries_at(page, position).values()
            if delivery.intent.ordered and delivery.is_scheduled
            if query.channel in (None, delivery.intent.channel) and query.tenant in (None, delivery.intent.tenant)
        ]
        memberships = compute_memberships(store.id_factory, deliveries, store.content.load_personal_data(deliveries))
        if len(memberships) < len(deliveries):
            raise InvalidInput(
                "position: an ordering key was erased after this preview, so its selection can't be reproduced."
                " Run a new preview."
            )
        for delivery in deliveries:
            row, (group, sequence) = build_schedule_row(delivery, 0), memberships[delivery.id]
            yield GroupMember(group, not row.started, sequence, row.due_at, row.first_position)
