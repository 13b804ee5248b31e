"""Rejects a mistyped tenant or channel, with which a command would match nothing and report success.

The errors name other tenants and channels, so they must not be raised for a tenant's own request.
"""

from sendbook.commands.channel_policy import ChannelPolicies, UnknownChannel
from sendbook.ledger.domain.errors import InvalidInput, quote_value, suggest_closest_match
from sendbook.ledger.store.store import Store
from sendbook.near_matches import is_near_tenant
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.queries.counters import get_status_totals, list_tenants
from sendbook.projections.queries.search import SearchQuery


def reject_mistyped_filters(
    store: Store, policies: ChannelPolicies, view_runner: ViewRunner, query: SearchQuery
) -> None:
    """Raise InvalidInput if the `channel` or `tenant` of `query` has no delivery and is probably mistyped."""
    if query.channel and query.channel not in policies:
        view_runner.advance_to_head()
        if query.channel not in (used_channels := get_status_totals(store)):
            if suggestion := suggest_closest_match(query.channel, {*policies, *used_channels}):
                raise UnknownChannel(f"unknown channel {quote_value(query.channel)}.{suggestion}", query.channel)
            if policies:
                raise policies.build_unknown_channel_error(query.channel)
    if error := find_tenant_error(store, view_runner, query.tenant):
        raise error


def find_tenant_error(store: Store, view_runner: ViewRunner, tenant: str | None) -> InvalidInput | None:
    """Return the error to raise if `tenant` has no delivery, and a tenant with a similar name has one."""
    if tenant is None:
        return None
    view_runner.advance_to_head()
    if get_status_totals(store, tenant):
        return None
    for other in list_tenants(store):
        if is_near_tenant(tenant, other):
            return InvalidInput(f"tenant: no message has {quote_value(tenant)}. Did you mean {quote_value(other)}?")
    return None
