"""Turns a search query into ordered index scans of the deliveries view.

Columns have the alias "d" for sendbook_deliveries. The aliases "a" and "b" are for sendbook_aliases, joined once for a
provider ID and once for a corrected address, and "r" is for sendbook_destinations.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import product
from operator import or_
from typing import Any

from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.counters import get_status_totals
from sendbook.projections.queries.destinations import find_destination_digests, is_destination_digest
from sendbook.projections.queries.holds import has_holds
from sendbook.projections.queries.lookup import find_by_id_or_key
from sendbook.projections.views.deliveries import INDEX_ORDER_EXPRESSION, QUEUED_IN_ORDER
lazy from sendbook.projections.queries.search import SearchQuery

PAGE_SIZE = 500
# Which of these a delivery shows depends on holds, which the view does not store.
HOLD_DEPENDENT_STATUSES = (Status.QUEUED, Status.DELAYED)
_STATUSES_WITH_CAUSE = (Status.FAILED, Status.EXPIRED, Status.SUPPRESSED, Status.CANCELLED)
# In order of preference among indexes with equal row estimates.
_LABEL_COLUMNS = ("cause", "status", "tenant", "channel", "category")
_TABLES_BY_ALIAS = frozendict(a="sendbook_aliases", b="sendbook_aliases", r="sendbook_destinations")

type Conditions = dict[str, Any]
"""The value that each column must equal, starting with the most selective column."""


def get_page_size(query: SearchQuery) -> int:
    return min(query.limit or PAGE_SIZE, PAGE_SIZE)


def build_scan_conditions(store: Store, query: SearchQuery) -> list[Conditions]:
    """Return the conditions of each scan. A delivery matches `query` if any scan returns it."""
    alternatives = _build_identifier_alternatives(store, query)
    label_values = {column: [value] for column in _LABEL_COLUMNS if (value := getattr(query, column))}
    if query.status:
        label_values["status"] = _list_stored_statuses(store, query.status)
    columns = list(label_values)
    if len(columns) > 1 and not alternatives:
        row_estimates, max_matches = _estimate_row_counts(store, query)
        if not max_matches:
            return []
        columns.sort(key=row_estimates.__getitem__)
    alternatives += ([{f"d.{column}": value} for value in label_values[column]] for column in columns)
    return [reduce(or_, combination, {}) for combination in product(*alternatives)]


def scan_index(store: Store, query: SearchQuery, conditions: Conditions, after: int, before: int) -> Iterator[int]:
    """Yield the first positions that satisfy `conditions`, strictly between `after` and `before`."""
    sql = _build_scan_sql(query, conditions)
    while first_positions := [
        position for (position,) in store.database.fetch_rows(sql, after, before, *conditions.values())
    ]:
        yield from first_positions
        after, before = (after, first_positions[-1]) if query.newest_first else (first_positions[-1], before)


def _list_stored_statuses(store: Store, status: Status) -> list[str]:
    """Return the statuses in the view of the deliveries that may show `status`."""
    if status is Status.QUEUED:
        return [status.value, QUEUED_IN_ORDER]
    if status is Status.DELAYED:
        return [status.value, QUEUED_IN_ORDER, *[Status.QUEUED.value] * has_holds(store)]
    return [status.value]


def _build_identifier_alternatives(store: Store, query: SearchQuery) -> list[list[Conditions]]:
    """Return, for each highly selective filter, the alternative conditions that satisfy it."""
    id_factory = store.id_factory
    alternatives: list[list[Conditions]] = []
    if query.provider_id:
        alternatives.append([{"a.blind_index": id_factory.compute_provider_id_index(query.provider_id)}])
    if query.key:
        # The view indexes only the keys of deliveries that have a tenant.
        without_tenant = [
            {"d.first_position": delivery.first_position}
            for delivery in find_by_id_or_key(store, query.key, None)
            if not delivery.intent.tenant
        ]
        alternatives.append([{"d.key": id_factory.compute_blind_index("key", query.key)}, *without_tenant])
    if query.ref:
        alternatives.append([{"d.ref": id_factory.compute_blind_index("ref", query.ref)}])
    if blind_indexes := [id_factory.compute_blind_index("to", address) for address in query.addresses]:
        columns = ("d.recipient", "b.blind_index")
        alternatives.append([{column: blind_index} for blind_index in blind_indexes for column in columns])
    if query.destination:
        digests = find_destination_digests(store, query.destination, query.tenant)
        alternatives.append([{"r.destination": digest} for digest in digests])
    return alternatives


def _estimate_row_counts(store: Store, query: SearchQuery) -> tuple[dict[str, int], int]:
    """Return upper bounds on the rows that each label's index would return, and on the rows that match all labels."""
    ledger_totals = get_status_totals(store)
    tenant_totals = get_status_totals(store, query.tenant) if query.tenant else ledger_totals
    statuses: Iterable[Status] = _STATUSES_WITH_CAUSE if query.cause else Status
    if query.status:
        statuses = HOLD_DEPENDENT_STATUSES if query.status in HOLD_DEPENDENT_STATUSES else [query.status]
    estimates = {
        "status": _sum_totals(ledger_totals, None, statuses),
        "tenant": _sum_totals(tenant_totals, None, Status),
        "channel": _sum_totals(ledger_totals, query.channel, Status),
    }
    # These columns have no totals, but a rare value is cheap to count.
    for column, upper_bound in (("cause", estimates["status"]), ("category", MAX_POSITION)):
        if value := getattr(query, column):
            sql = f"SELECT count(*) FROM (SELECT 1 FROM sendbook_deliveries WHERE {column} = $1 LIMIT $2) AS sample"
            [(row_count,)] = store.database.fetch_rows(sql, value, PAGE_SIZE)
            estimates[column] = row_count if row_count < PAGE_SIZE else upper_bound
    return estimates, _sum_totals(tenant_totals, query.channel, statuses)


def _sum_totals(totals: dict[str, Counter[Status]], channel: str | None, statuses: Iterable[Status]) -> int:
    return sum(counts[status] for name, counts in totals.items() if channel in (None, name) for status in statuses)


def _build_scan_sql(query: SearchQuery, conditions: Conditions) -> str:
    """Return the query for one page. $1 and $2 are its exclusive bounds, and the values of `conditions` follow."""
    joined_aliases = [column.partition(".")[0] for column in conditions if not column.startswith("d.")]
    driving_alias = joined_aliases[0] if joined_aliases else "d"
    order_by = f"{driving_alias}.{INDEX_ORDER_EXPRESSION}" if conditions else "d.first_position"
    # coalesce() hides a column from the planner, which then has to use the index of the first condition.
    predicates = [
        f"{f'coalesce({column}, NULL)' if index and column.startswith('d.') else column} = ${index + 3}"
        for index, column in enumerate(conditions)
    ]
    predicates += [f"{order_by} > $1", f"{order_by} < $2"]
    predicates += [f"{alias}.first_position = d.first_position" for alias in joined_aliases]
    if query.destination and not is_destination_digest(query.destination):
        # A name must not lead to the deliveries that it was erased from.
        predicates.append("r.address_position IS NOT NULL")
    tables = [*(f"{_TABLES_BY_ALIAS[alias]} {alias}" for alias in joined_aliases), "sendbook_deliveries d"]
    return f"""SELECT {order_by} FROM {" CROSS JOIN ".join(tables)} WHERE {" AND ".join(predicates)}
        ORDER BY {order_by} {"DESC" if query.newest_first else ""} LIMIT {get_page_size(query)}"""
