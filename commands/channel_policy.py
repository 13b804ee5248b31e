"""The channel settings that commands depend on. They exclude how a channel sends."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from sendbook.ledger.domain.addresses import Medium, normalize_address
from sendbook.ledger.domain.errors import InvalidInput, quote_value, suggest_closest_match
from sendbook.ledger.domain.notification import Notification
from sendbook.ledger.domain.retry import Promises, RetryProfile


@dataclass(frozen=True, slots=True)
class ChannelPolicy:
    retry: RetryProfile
    capabilities: Promises
    validate_target: Callable[[str | None, Notification], str | None]
    get_destination: Callable[[str | None], str | None]
    uses_address: bool
    concurrency: int
    rate_limit: float | None
    breaker_failures: int
    breaker_cooldown_ms: int
    allow_only: tuple[str, ...] | None
    medium: Medium | None = None
    suppression_group: str | None = None
    group_channels: frozenset[str] = frozenset()
    """The configured channels that have this `suppression_group`."""
    get_unsent_fields: Callable[[Notification], Mapping[str, str]] = lambda notification: {}

    @property
    def tolerates_repeats(self) -> bool:
        """True if an attempt that a crash leaves uncertain is resent without harm to its recipient."""
        expects_repeats = self.capabilities.expects_repeats and self.retry.max_uncertain_resends > 0
        return (expects_repeats or self.capabilities.deduplicates_for_ms > 0) and self.retry.max_attempts > 1

    def allows_delivery(self, channel: str, to: str | None) -> bool:
        """Check `to` against the allow-list, whose entries are addresses or patterns such as "*@example.com".

        The entry "channel:NAME" allows the channel's own receiver, such as a fixed URL, if `to` is None or a label.
        """
        if self.allow_only is None:
            return True
        names = [] if to is None else [normalize_address(to)]
        if to is None or not self.uses_address:
            names.append(f"channel:{channel}")
        return any(_compile_pattern(entry).fullmatch(name) for entry in self.allow_only for name in names)


@cache
def _compile_pattern(entry: str) -> re.Pattern[str]:
    """Compile `entry`. Only a final * matches separators, so a match cannot contain another host or address."""
    parts = map(re.escape, entry.removesuffix("*").split("*"))
    return re.compile(r"[^\s@,;/\\?#]*".join(parts) + ".*" * entry.endswith("*"))


class UnknownChannel(InvalidInput):
    def __init__(self, message: str, channel: str) -> None:
        super().__init__(message)
        self.channel = channel


class ChannelPolicies(dict[str, ChannelPolicy]):
    """The policies by channel name. Indexing with an unknown name raises UnknownChannel."""

    def __missing__(self, channel: str) -> ChannelPolicy:
        raise self.build_unknown_channel_error(channel)

    def build_unknown_channel_error(self, channel: str) -> UnknownChannel:
        listing = f" The channels are: {', '.join(sorted(self)[:10])}." if self else " No channel is configured."
        hint = suggest_closest_match(channel, self) or listing
        return UnknownChannel(f"unknown channel {quote_value(channel)}.{hint}", channel)

    def get_capabilities(self, channel: str) -> Promises:
        """Return the capabilities of `channel`. A channel that this process has not configured has none."""
        return self[channel].capabilities if channel in self else Promises()
