"""Validates the arguments that select suppressions, and adds, lifts or lists those that match."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Literal, Self, override

from pydantic import Field, model_validator

from sendbook.address_normalization import AddressNormalizer
from sendbook.commands.audit_info import AuditInfo
from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.suppress import lift_suppressions, suppress_addresses
from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.domain.notification import Address, ChannelName, InputModel, Label
from sendbook.ledger.domain.recipient import MANUAL, SuppressionKey, SuppressionScope, is_same_category
from sendbook.ledger.domain.suppression_rules import LiftFilter, OperatorSuppressionError
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store
from sendbook.near_matches import is_near_label
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.queries.lookup import has_channel
from sendbook.projections.queries.search import SearchQuery, iter_matching_deliveries, iter_matching_positions
from sendbook.projections.queries.suppressions import Suppression, find_suppressions, iter_suppressions

_MAX_COMPARED_DELIVERIES = 50


class _ScopeRequest(InputModel):
    to: Address
    tenant: Label | None = None
    all_tenants: bool | None = None
    category: Label | None = None
    medium: Medium | None = None
    channel: ChannelName | None = None
    as_tenant: bool = False

    @model_validator(mode="after")
    def _validate_tenant(self) -> Self:
        if self.tenant and self.all_tenants:
            raise ValueError("give a tenant or all_tenants, not both")
        if self.as_tenant and not self.tenant:
            raise ValueError("tenant: is required if as_tenant is True")
        return self


class SuppressRequest(_ScopeRequest):
    source: ChannelName = MANUAL

    @model_validator(mode="after")
    def _validate_channel(self) -> Self:
        if self.medium and self.channel:
            raise ValueError("give a medium or a channel, not both")
        return self

    def to_key(self) -> SuppressionKey:
        all_tenants = self.tenant is None and self.all_tenants is not False
        scope = SuppressionScope(self.tenant, self.category, all_tenants, self.medium, self.channel)
        return SuppressionKey(scope, self.source, "tenant" if self.as_tenant else None)


class LiftRequest(_ScopeRequest):
    source: ChannelName | None = None
    cursor: Annotated[int, Field(ge=0, lt=MAX_POSITION)] | None = None

    def to_filter(self) -> LiftFilter:
        return LiftFilter(
            self.tenant, self.all_tenants, self.category, self.medium, self.channel, self.source, self.cursor
        )


class LiftResult(str):
    """Equals "lifted" or "not-suppressed". `remaining` has the suppressions of the address that are still in force.

    If the call named a tenant, `remaining` has only those that apply to that tenant.
    """

    remaining: list[Suppression]

    def __new__(cls, result: str, remaining: Iterable[Suppression] = ()) -> Self:
        instance = super().__new__(cls, result)
        instance.remaining = list(remaining)
        return instance

    @override
    def __repr__(self) -> str:
        sources = ", ".join(suppression.source for suppression in self.remaining)
        return f"<{self}, and still suppressed by: {sources}>" if sources else super().__repr__()


@dataclass(frozen=True)
class SuppressionList:
    store: Store
    policies: ChannelPolicies
    view_runner: ViewRunner
    normalizer: AddressNormalizer

    def add_suppression(
        self, request: SuppressRequest, audit_info: AuditInfo
    ) -> Literal["suppressed", "already-suppressed"]:
        """Raise InvalidInput if the address or the scope is probably mistyped, and would stop nothing."""
        self._require_known_channels(request)
        addresses = self.normalizer.resolve_address(request.to, request.tenant, request.channel)
        self._reject_mistyped_labels(request, addresses)
        is_new = suppress_addresses(self.store, addresses, request.to_key(), audit_info)
        return "suppressed" if is_new else "already-suppressed"

    def lift_suppressions(self, request: LiftRequest, audit_info: AuditInfo) -> LiftResult:
        if request.cursor is None:
            addresses = [request.to, *self.normalizer.resolve_address(request.to, request.tenant, request.channel)]
        else:
            # The cursor identifies one entry, so an ambiguous address cannot select the wrong one.
            addresses = list(self.normalizer.expand_query(SearchQuery(to=request.to)).addresses)
        was_lifted = lift_suppressions(self.store, addresses, request.to_filter(), audit_info, request.as_tenant)
        remaining = [
            suppression
            for suppression in find_suppressions(self.store, addresses)
            if suppression.all_tenants or request.tenant in (None, suppression.tenant)
        ]
        # A tenant can't list these, so "not-suppressed" would be untrue and unexplained.
        if request.as_tenant and not was_lifted and remaining and all(entry.all_tenants for entry in remaining):
            raise OperatorSuppressionError(
                "to: the address has a suppression that covers every tenant, which only the operator can lift."
            )
        return LiftResult("lifted" if was_lifted else "not-suppressed", remaining)

    def search_suppressions(self, query: SearchQuery) -> Iterator[Suppression]:
        """Return the active suppressions that match the address, tenant, cursor and limit of `query`, newest first."""
        cursor = query.after or MAX_POSITION
        if query.to is None:
            self.view_runner.advance_to_head()
            return islice(iter_suppressions(self.store, query.tenant, cursor), query.limit)
        matches = (
            suppression
            for suppression in find_suppressions(self.store, self.normalizer.expand_query(query).addresses)
            if query.tenant in (None, suppression.tenant) and suppression.cursor < cursor
        )
        return islice(matches, query.limit)

    def _require_known_channels(self, request: SuppressRequest) -> None:
        if request.channel and request.channel not in self.policies:
            self.view_runner.advance_to_head()
            if not has_channel(self.store, request.channel):
                raise self.policies.build_unknown_channel_error(request.channel)
        media = {policy.medium for policy in self.policies.values()}
        if request.medium and media and request.medium not in media:
            raise InvalidInput(
                f"medium: no configured channel has the medium {quote_value(request.medium)}. Set `medium` on a"
                " channel, or pass `channel` instead."
            )

    def _reject_mistyped_labels(self, request: SuppressRequest, addresses: list[str]) -> None:
        """Reject a tenant or category that no delivery has, if a recent one to `addresses` has a near match."""
        tenant, category = request.tenant, request.category
        if not (category or (tenant and not request.as_tenant)):
            return
        self.view_runner.advance_to_head()
        if tenant and not request.as_tenant and not self._has_delivery(SearchQuery(tenant=tenant)):
            _reject_near_match("tenant", tenant, [labels[0] for labels in self._list_recent_labels(addresses, None)])
        if category and not self._has_delivery(SearchQuery(tenant=tenant, category=category)):
            categories = [labels[1] for labels in self._list_recent_labels(addresses, tenant)]
            if not any(is_same_category(category, other) for other in categories):
                _reject_near_match("category", category, categories)

    def _has_delivery(self, query: SearchQuery) -> bool:
        return any(iter_matching_positions(self.store, query.model_copy(update={"limit": 1})))

    def _list_recent_labels(self, addresses: list[str], tenant: str | None) -> list[tuple[str | None, str | None]]:
        """Return the tenant and category of the latest deliveries to `addresses`."""
        query = SearchQuery(to=addresses[0], tenant=tenant, limit=_MAX_COMPARED_DELIVERIES, newest_first=True)
        deliveries = iter_matching_deliveries(self.store, query.with_addresses(addresses))
        return [(delivery.intent.tenant, delivery.intent.category) for delivery in deliveries]


def _reject_near_match(parameter: str, label: str, used_labels: Iterable[str | None]) -> None:
    for used_label in used_labels:
        if used_label and is_near_label(label, used_label):
            raise InvalidInput(
                f"{parameter}: no message has {quote_value(label)}. Did you mean {quote_value(used_label)}?"
            )
