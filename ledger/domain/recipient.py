"""The recipient aggregate, and the messages that each of its suppressions covers."""

from collections.abc import Iterable
from typing import NamedTuple, Self, override

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.aggregate import Aggregate
from sendbook.ledger.domain.events.recipient import SuppressionOrigin
from sendbook.ledger.domain.outcome import OutcomeKind

HARD_BOUNCE = "hard-bounce"
OPTED_OUT = "opted-out"
COMPLAINT = "complaint"
MANUAL = "manual"
NOT_ALLOWED = "not-on-allow-list"
RECIPIENT_ACTOR = "recipient"
# Every other cause, including an operator's custom source, is a refusal and ends a fallback chain.
NON_REFUSAL_CAUSES = frozenset({HARD_BOUNCE, NOT_ALLOWED, OutcomeKind.POLICY.value})


class ChannelTraits(NamedTuple):
    """The properties of a channel that determine which suppressions apply. `name` is None if it is unknown.

    `group_channels` are the configured channels of `suppression_group`. `uses_address` is False if the channel uses
    `to` only as an identifier.
    """

    name: str | None = None
    medium: Medium | None = None
    suppression_group: str | None = None
    group_channels: frozenset[str] = frozenset()
    uses_address: bool = True

    def shares_opt_outs_with(self, channel: str | None, suppression_group: str | None) -> bool:
        """Return True if `channel` is this one or is in its group, by the stored `suppression_group` or the current."""
        if channel == self.name or channel in self.group_channels:
            return True
        return suppression_group is not None and suppression_group == self.suppression_group


def is_same_category(first: str | None, second: str | None) -> bool:
    return (first and first.casefold()) == (second and second.casefold())


class SuppressionScope(NamedTuple):
    """The messages that a suppression covers. A `category` of None covers all categories.

    It covers the channels of `medium`, and also `channel`. If both are None, it covers every channel.
    """

    tenant: str | None = None
    category: str | None = None
    all_tenants: bool = False
    medium: Medium | None = None
    channel: str | None = None
    suppression_group: str | None = None

    @classmethod
    def from_attributes(cls, source: object) -> Self:
        return cls._make(getattr(source, name) for name in cls._fields)

    @property
    def covers_all_channels(self) -> bool:
        return self.medium is None and self.channel is None

    def matches_message(self, tenant: str | None, category: str | None) -> bool:
        matches_category = self.category is None or is_same_category(self.category, category)
        return (self.all_tenants or self.tenant == tenant) and matches_category

    def matches_channel(self, name: str | None, medium: Medium | None) -> bool:
        if self.covers_all_channels:
            return True
        return (name is not None and name == self.channel) or (medium is not None and medium == self.medium)

    def includes_scope(self, other: SuppressionScope) -> bool:
        return (
            (self.all_tenants or not other.all_tenants)
            and self.matches_message(other.tenant, other.category)
            and self.matches_channel(other.channel, other.medium)
        )


class SuppressionKey(NamedTuple):
    """Identifies one suppression of a recipient. The fields are described at `RecipientSuppressed`."""

    scope: SuppressionScope
    source: str
    origin: SuppressionOrigin | None = None
    receipt: bytes | None = None

    def covers_message(self, tenant: str | None, category: str | None, channel: ChannelTraits) -> bool:
        scope = self.scope
        if not scope.matches_message(tenant, category) or (self.source == HARD_BOUNCE and not channel.uses_address):
            return False
        if scope.matches_channel(channel.name, channel.medium):
            return True
        return self.origin == "provider" and channel.shares_opt_outs_with(scope.channel, scope.suppression_group)


class SuppressionEntry(NamedTuple):
    """`occurred_at` is the time of the latest opt-out that the provider reported, and None for other entries."""

    key: SuppressionKey
    actor: str
    recorded_at_ms: int
    position: int
    occurred_at: int | None = None

    @property
    def scope(self) -> SuppressionScope:
        return self.key.scope

    @property
    def source(self) -> str:
        return self.key.source


class Recipient(Aggregate):
    """The suppressions of one normalized address in all tenants. They survive erasure: the ID is a keyed digest.

    `lifted_at` has the time at which each suppression was last lifted on request.
    """

    __slots__ = ("erased_tenants", "lifted_at", "opt_ins", "suppressions")

    def __init__(self, id: bytes) -> None:
        super().__init__(id)
        self.suppressions: list[SuppressionEntry] = []
        self.lifted_at: dict[SuppressionKey, int] = {}
        self.opt_ins: tuple[ev.OptInRecorded, ...] = ()
        self.erased_tenants: set[str | None] = set()

    @override
    def apply_event(self, event: ev.Event, recorded_at_ms: int, position: int) -> None:
        if isinstance(event, ev.ContentErased):
            self.erased_tenants.add(event.tenant)
        elif isinstance(event, ev.OptInRecorded):
            self.opt_ins += (event,)
        elif isinstance(event, ev.RecipientSuppressed):
            key = SuppressionKey(SuppressionScope.from_attributes(event), event.source, event.origin, event.receipt)
            self._remove_entries([key])
            self.suppressions.append(SuppressionEntry(key, event.actor, recorded_at_ms, position, event.occurred_at))
        elif isinstance(event, ev.SuppressionLifted):
            scope = SuppressionScope.from_attributes(event)
            if event.source is None:
                keys = [entry.key for entry in self.suppressions if entry.scope == scope]
            else:
                keys = [SuppressionKey(scope, event.source, event.origin, event.receipt)]
            self._remove_entries(keys)
            if event.cause is None:
                self.lifted_at |= dict.fromkeys(keys, recorded_at_ms)

    def _remove_entries(self, keys: Iterable[SuppressionKey]) -> None:
        removed_keys = set(keys)
        self.suppressions = [entry for entry in self.suppressions if entry.key not in removed_keys]

    def is_erased(self, tenant: str | None) -> bool:
        """Return True if new events of `tenant` must omit this address. If `tenant` is None, any erasure counts."""
        return bool(self.erased_tenants) if tenant is None else not self.erased_tenants.isdisjoint((None, tenant))

    def get_suppression_source(self, tenant: str | None, category: str | None, *, channel: ChannelTraits) -> str | None:
        """Return the source of a suppression that covers a message, or None. A refusal takes precedence."""
        sources = [entry.source for entry in self.suppressions if entry.key.covers_message(tenant, category, channel)]
        return min(sources, key=lambda source: source == HARD_BOUNCE, default=None)
