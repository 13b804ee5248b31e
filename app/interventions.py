"""Validation that an operator's interventions need before their commands run."""

import os
from collections.abc import Sequence

from sendbook.commands.audit_info import AuditInfo
from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.errors import IllegalTransition, InvalidInput
from sendbook.ledger.domain.flow_control import ALL_CHANNELS
from sendbook.ledger.domain.notification import Target
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.queries.holds import select_channel_hold_rows
from sendbook.projections.queries.lookup import has_channel
lazy from sendbook.commands.retry import Retried, RetryCommand, RetryOptions


def parse_audit_info(actor: str | None, reason: str | None) -> AuditInfo:
    """Validate `actor` and `reason`. The actor defaults to the user who runs the process."""
    actor = actor or os.environ.get("USER") or os.environ.get("USERNAME") or "operator"
    return AuditInfo.parse({"actor": actor, "reason": reason})


def retry_single_delivery(
    store: Store,
    policies: ChannelPolicies,
    deliveries: Sequence[Delivery],
    options: RetryOptions,
    audit_info: AuditInfo,
) -> Retried:
    """Retry the only element of `deliveries`. Raise InvalidInput if there are several."""
    if len(deliveries) > 1:
        raise InvalidInput(f"that notification has {len(deliveries)} targets. Retry one by its delivery's ID.")
    [result] = RetryCommand(store, policies, options, audit_info).retry_deliveries({deliveries[0].id: 0})
    if isinstance(result, IllegalTransition):
        raise result
    return result


def require_known_channel(store: Store, policies: ChannelPolicies, view_runner: ViewRunner, channel: str) -> None:
    """Raise unless `channel` is "*", is configured, or has a hold or a delivery. A typo must not appear to succeed."""
    if channel == ALL_CHANNELS or Target.parse({"channel": channel}).channel in policies:
        return
    view_runner.advance_to_head()
    if not (any(hold.channel == channel for hold in select_channel_hold_rows(store)) or has_channel(store, channel)):
        raise policies.build_unknown_channel_error(channel)
