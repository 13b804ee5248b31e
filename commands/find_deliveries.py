"""Resolves the ID or key that a caller passes to its deliveries, draining the inbox if they are still in it."""

from collections.abc import Callable

from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.errors import InvalidInput, NotFound, quote_value
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.lookup import find_by_id_or_key, find_tenants_with_key
lazy from sendbook.commands.drain_inbox import drain_inbox
lazy from sendbook.projections.engine.runner import ViewRunner


def find_deliveries(
    store: Store,
    policies: ChannelPolicies,
    get_view_runner: Callable[[], ViewRunner],
    id: str,
    tenant: str | None,
    max_position: int,
) -> list[Delivery]:
    """Return the deliveries that `id` names, as of `max_position`, or raise NotFound.

    With `tenant`, only that tenant's deliveries match. Without it, a key may belong to any single tenant. Only that
    last search needs the views, so `get_view_runner` is not called otherwise.
    """
    if not isinstance(id, str):
        raise InvalidInput(f"id: must be a string, such as the `id` of `send`'s result; got {type(id).__name__}.")
    if not isinstance(tenant, str | None):
        raise InvalidInput(f"tenant: must be a string; got {type(tenant).__name__}.")
    deliveries = find_by_id_or_key(store, id, tenant, max_position)
    if not deliveries and not store.inbox.is_empty():
        drain_inbox(store, policies, None)
        deliveries = find_by_id_or_key(store, id, tenant, max_position)
    if not deliveries and tenant is None:
        get_view_runner().advance_to_head()
        tenants = find_tenants_with_key(store, id)
        if len(tenants) > 1:
            raise InvalidInput(f"several tenants have the key {quote_value(id)}. Name the tenant, or use the ID.")
        deliveries = find_by_id_or_key(store, id, tenants[0], max_position) if tenants else []
    if not deliveries:
        verb = "has" if max_position == MAX_POSITION else "then had"
        raise NotFound(f"no delivery {verb} the ID or key {quote_value(id)}.")
    return deliveries
