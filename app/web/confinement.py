"""Confines a tenant's key to its granted channels, for both the API and the console.

The operator can send a tenant's messages on other channels too. The key sees those deliveries, with an alias in place
of the channel's name.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from pydantic import BaseModel
from pydantic_core import from_json

from sendbook.auth import Principal
from sendbook.client import Ledger, derive_secret_key
from sendbook.commands.bulk import BulkResult
from sendbook.commands.channel_policy import UnknownChannel
from sendbook.commands.retry import Retried
from sendbook.keywords import NotificationLike
from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.domain.flow_control import ALL_CHANNELS
from sendbook.ledger.domain.notification import Notification
from sendbook.ledger.proofs.proof import Proof
from sendbook.projections.queries.feed import EventPage
from sendbook.projections.queries.history import History
from sendbook.projections.queries.stats import Stats
from sendbook.suppressions import LiftResult

_ALIAS_PREFIX = "other-"
_CHANNEL_FIELDS = frozenset({"channel", "suppression_group"})
# The other methods whose results `_mask_result` covers. A tenant's request can call no method that is not listed.
_MASKED_METHODS = frozenset(
    {"status", "deliveries", "list", "message", "dead_letters", "holds", "latest_checkpoint"}
    | {"cancel", "cancel_all", "erase", "suppress", "suppressions", "unsuppress"}
)
# Unless `as_tenant` is True, these reject a mistyped tenant with the name of another.
_SUGGESTING_METHODS = frozenset({"retry_all", "cancel_all", "erase"})


def confine_ledger(ledger: Ledger, principal: Principal) -> Ledger:
    """Return the ledger that the request handlers of `principal` use."""
    return ledger if principal.tenant is None else cast(Ledger, _ConfinedLedger(ledger, principal))


def check_targets(ledger: Ledger, principal: Principal, raw_notification: NotificationLike) -> NotificationLike:
    """Return the notification to record. Raise InvalidInput unless `principal` may send to each of its targets."""
    if principal.tenant is None:
        return raw_notification
    notification = Notification.parse(raw_notification)
    for channel in [target.channel for target in notification.targets] or [notification.channel or ""]:
        principal.require_channel(channel)
        if channel not in ledger.channels:
            raise _build_unconfigured_error(channel)
    return notification


def _build_unconfigured_error(channel: str) -> InvalidInput:
    """Return the replacement for UnknownChannel, whose message lists the channels of every tenant."""
    return InvalidInput(f"channel {quote_value(channel)} is not configured on this server. Ask the operator to add it.")


class _ConfinedLedger:
    """A proxy of a Ledger. It checks each `channel` argument, and masks the channel names in each result."""

    def __init__(self, ledger: Ledger, principal: Principal) -> None:
        self._ledger = ledger
        self._principal = principal
        self.channels = {name: channel for name, channel in ledger.channels.items() if principal.can_use_channel(name)}

    def __getattr__(self, name: str) -> Any:
        if name not in _MASKED_METHODS:
            raise AttributeError(f"Ledger.{name} is not available to a tenant's key, because its result is not masked.")
        return partial(self._call_method, name)

    def retry(self, id: str, **options: Any) -> Retried:
        for delivery in self.deliveries(id, tenant=self._principal.tenant):
            self._principal.require_channel(delivery.channel)
        return cast(Retried, self._call_method("retry", id, **options))

    def retry_all(self, **options: Any) -> BulkResult:
        allowed_channels = self._principal.channels or ()
        return cast(BulkResult, self._call_method("retry_all", allowed_channels=allowed_channels, **options))

    def prove(self, id: str, **options: Any) -> Proof:
        """Refuse a proof that names another channel, since its events can't be altered."""
        proof = self._ledger.prove(id, **options)
        for event in proof.events:
            if channel := from_json(event.data).get("channel"):
                self._principal.require_channel(self._mask_channel(channel))
        return proof

    def history(self, id: str, **options: Any) -> History:
        return self._ledger.history(id, format_channel=self._mask_channel, **options)

    def event_page(self, *arguments: Any, **options: Any) -> EventPage:
        page = self._ledger.event_page(*arguments, **options)
        events = [
            event.model_copy(update={"data": event.data | self._mask_fields(event.data)}) for event in page.events
        ]
        return page.model_copy(update={"events": events})

    def stats(self, **options: Any) -> Stats:
        stats: Stats = self._call_method("stats", **options)
        channels = {self._mask_channel(name): channel_stats for name, channel_stats in stats.channels.items()}
        # Sorted again, because the order of the real names would hint at them.
        return stats.model_copy(update={"channels": dict(sorted(channels.items()))})

    def _call_method(self, method_name: str, /, *arguments: Any, **options: Any) -> Any:
        if options.get("channel") is not None:
            options["channel"] = self._resolve_channel(options["channel"])
        if method_name in _SUGGESTING_METHODS:
            options["as_tenant"] = True
        try:
            return self._mask_result(getattr(self._ledger, method_name)(*arguments, **options))
        except UnknownChannel as error:
            raise _build_unconfigured_error(self._mask_channel(error.channel)) from None

    def _resolve_channel(self, name: str) -> str:
        """Return the channel that `name` is, or is the alias of. Raise ChannelNotGranted for any other name."""
        if name.startswith(_ALIAS_PREFIX):
            used_channels = self._ledger.stats(window="1m", tenant=self._principal.tenant).channels
            for channel in {*used_channels, *self._ledger.channels}:
                if self._mask_channel(channel) == name:
                    return channel
        self._principal.require_channel(name)
        return name

    def _mask_channel(self, channel: str) -> str:
        if channel == ALL_CHANNELS or self._principal.can_use_channel(channel):
            return channel
        label = f"channel-alias\0{self._principal.tenant}\0{channel}"
        return _ALIAS_PREFIX + derive_secret_key(self._ledger, label)[:6].hex()

    def _mask_fields(self, fields: dict[str, Any]) -> dict[str, str]:
        """Return the masked value of each of `fields` that names a channel."""
        return {name: self._mask_channel(fields[name]) for name in _CHANNEL_FIELDS if fields.get(name)}

    def _mask_result(self, result: Any) -> Any:
        """Mask a model or a named tuple, or each item of a list or an iterator."""
        if isinstance(result, LiftResult):
            return LiftResult(str(result), self._mask_result(result.remaining))
        if isinstance(result, BaseModel):
            return result.model_copy(update=self._mask_fields(vars(result)))
        if isinstance(result, tuple) and hasattr(result, "_asdict") and hasattr(result, "_replace"):
            return result._replace(**self._mask_fields(result._asdict()))
        if isinstance(result, list):
            return list(map(self._mask_result, result))
        return map(self._mask_result, result) if isinstance(result, Iterator) else result
