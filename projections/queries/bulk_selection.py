"""Selects the deliveries that matched a search at a log position, so that a preview and its command agree."""

import heapq
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched, groupby, islice

from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.times import to_ms
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.past_holds import SelectionPoint, find_blocked_at, select_group_members
from sendbook.projections.queries.search import SearchQuery, iter_matching_positions
from sendbook.projections.queries.search_plan import HOLD_DEPENDENT_STATUSES, PAGE_SIZE
from sendbook.projections.queries.status import get_display_status
from sendbook.projections.queries.wait_reasons import UnloggedHolds, get_wait_reasons

_INTENT_FILTERS = ("channel", "tenant", "category")
# Any other filter identifies a few deliveries through an index.
_AGGREGATE_FILTERS = {*_INTENT_FILTERS, "status", "cause", "since", "until", "after", "limit", "newest_first"}


def select_as_of(store: Store, query: SearchQuery, point: SelectionPoint) -> array[int]:
    """Return the first positions of the deliveries that `list` showed for `query` at `point`, in the query's order.

    The views must have reached its position. They decide for the streams that have had no event since.
    """
    position, depends_on_holds = point.position, query.status in HOLD_DEPENDENT_STATUSES
    scans = [
        iter_matching_positions(store, query.model_copy(update={"status": status, "limit": None}))
        for status in (HOLD_DEPENDENT_STATUSES if depends_on_holds else [query.status])
    ]
    merged = groupby(heapq.merge(*scans, reverse=query.newest_first))
    view_matches = array("q", (first_position for first_position, _ in merged if first_position <= position))
    group_members = select_group_members(store, position) if depends_on_holds else []
    # Read last, so that it includes every stream that the view or the schedule moved during those reads.
    changed = _list_changed_streams(store, position)
    blocked_positions = find_blocked_at(store, query, position, group_members, changed) if depends_on_holds else ()
    holds = UnloggedHolds(blocked_positions, dict.fromkeys(point.limited_channels, 0))
    filter_as_of = partial(_filter_as_of, store, query, point, holds)
    unchanged_matches: Iterable[int] = (match for match in view_matches if match not in changed)
    if depends_on_holds:
        unchanged_matches = filter_as_of(unchanged_matches, lambda delivery: True)
    changed_matches = filter_as_of(changed, _build_predicate(store, query)) if changed else ()
    matches = heapq.merge(
        unchanged_matches, sorted(changed_matches, reverse=query.newest_first), reverse=query.newest_first
    )
    return array("q", islice(matches, query.limit))


def _list_changed_streams(store: Store, position: int) -> set[int]:
    """Return the first position of each stream that existed at `position`, and has had an event since."""
    # "+ 0" makes the planner use the primary key.
    sql = "SELECT DISTINCT first_position + 0 FROM sendbook_log WHERE position > $1 AND first_position + 0 <= $1"
    return {first_position for (first_position,) in store.database.fetch_rows(sql, position)}


def _filter_as_of(
    store: Store,
    query: SearchQuery,
    point: SelectionPoint,
    holds: UnloggedHolds,
    first_positions: Iterable[int],
    predicate: Callable[[Delivery], bool],
) -> Iterator[int]:
    """Yield, in order, the `first_positions` that satisfy `predicate` and had the query's status and cause."""
    for page in batched(first_positions, PAGE_SIZE, strict=False):
        deliveries = list(filter(predicate, store.repository.get_deliveries_at(page, point.position).values()))
        waits = get_wait_reasons(store, deliveries, point.time_ms or 0, point.position, holds)
        matches = {
            delivery.first_position
            for delivery in deliveries
            if get_display_status(delivery, waits.get(delivery.id)) is query.status
            and query.cause in (None, delivery.cause)
        }
        yield from filter(matches.__contains__, page)


def _build_predicate(store: Store, query: SearchQuery) -> Callable[[Delivery], bool]:
    """Return a predicate for the filters of `query` other than status and cause."""
    if query.model_dump(exclude_none=True, exclude=_AGGREGATE_FILTERS):
        matches = set(
            iter_matching_positions(store, query.model_copy(update={"status": None, "cause": None, "limit": None}))
        )
        return lambda delivery: delivery.first_position in matches

    def matches_query(delivery: Delivery) -> bool:
        cursor, after = delivery.first_position, query.after
        return (
            all(getattr(query, name) in (None, getattr(delivery.intent, name)) for name in _INTENT_FILTERS)
            and (query.since is None or delivery.recorded_at >= to_ms(query.since))
            and (query.until is None or delivery.recorded_at < to_ms(query.until))
            and (after is None or (cursor < after if query.newest_first else cursor > after))
        )

    return matches_query
