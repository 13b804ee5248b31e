"""The interface that every channel implements."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, ClassVar

from pydantic import Field

from sendbook.channels.settings import Breaker, PositiveDuration, RatePerSecond, Retry, Settings
from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.errors import InvalidInput, SendbookError
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import ChannelName, Notification
from sendbook.ledger.domain.outcome import RETRYABLE_OUTCOMES, Outcome, OutcomeKind, Party
from sendbook.ledger.domain.receipt import Receipt
from sendbook.ledger.domain.retry import Promises


class UnverifiedReceipt(SendbookError):
    """A callback failed authentication, so none of its content may be trusted."""


@dataclass(frozen=True, slots=True)
class ReceiptRequest:
    """A provider's raw callback request. Header names are lower case, and `query` is not percent-decoded."""

    body: bytes
    headers: Mapping[str, str]
    query: str = ""


def build_bad_address_outcome(error: InvalidInput) -> Outcome:
    """Return the outcome for an address that was recorded under other settings and now fails validation.

    The address is not suppressed, because it may be valid for another channel.
    """
    return Outcome.invalid_address("bad-address", str(error), blocks_address=False)


def set_default_party(outcome: Outcome, party: Party) -> Outcome:
    """Attribute a retryable or uncertain `outcome` to `party`, unless it already names one, and return it."""
    if outcome.party is None and (outcome.kind in RETRYABLE_OUTCOMES or outcome.kind is OutcomeKind.UNCERTAIN):
        outcome.party = party
    return outcome


class Channel(Settings):
    """The base class of channels. Its fields are its settings, in code and in the config file.

    Only `send` is required. Store credentials in `SecretStr` fields, which are redacted from everything that the
    channel reports. Open connections on first use, because a process that only records never sends.
    """

    receipt_status: ClassVar[int] = 200
    """The HTTP status that acknowledges a callback to the provider."""

    timeout: PositiveDuration = timedelta(seconds=15)
    concurrency: Annotated[int, Field(ge=1, le=10_000)] = 64
    rate_limit: RatePerSecond | None = None
    retry: Retry = Field(default_factory=Retry)
    breaker: Breaker = Field(default_factory=Breaker)
    allow_only: tuple[str, ...] | None = None
    medium: Medium | None = None
    """A bounce or complaint covers every channel of this medium. If it is None, it covers only this channel."""
    suppression_group: ChannelName | None = None
    """An opt-out that the provider reports on this channel also covers the channels with the same group."""

    @property
    def promises(self) -> Promises:
        """The provider's capabilities, which determine how an uncertain attempt is resolved."""
        return Promises()

    @property
    def sends(self) -> bool:
        """False for a plain Channel, which only holds settings for an external sender that claims and reports."""
        return type(self).send is not Channel.send

    @property
    def uses_address(self) -> bool:
        """False if `to` is only a label for the recipient, so that an invalid address does not block this channel."""
        return True

    def check_address(self, to: str | None) -> str | None:
        """Return the normalized form of `to`. Raise InvalidInput if this channel can never reach it.

        Suppression, erasure and search also call this, so that they match every form of an address that intake accepts.
        """
        return to

    def check(self, to: str | None, notification: Notification) -> str | None:
        """Return `check_address(to)`. Raise InvalidInput if this channel can never send `notification`."""
        return self.check_address(to)

    def get_unsent_fields(self, notification: Notification) -> Mapping[str, str]:
        """Return the reason, by field name, for each content field of `notification` that `send` would omit.

        Intake rejects a notification that has a field which all of its targets omit.
        """
        return {}

    def destination(self, to: str | None) -> str | None:
        """Return the name of the receiver for `to`, if that depends on the address. Each has its own breaker."""
        return None

    async def send(self, message: Message) -> Outcome:
        """Submit `message` once, without retrying. An exception, or exceeding `timeout`, is an uncertain outcome."""
        raise NotImplementedError

    async def lookup(self, message: Message) -> Outcome | None:
        """Return an accepted outcome if the provider has `message`, None if not, and any other outcome if unknown."""
        raise NotImplementedError

    async def read_receipts(self, request: ReceiptRequest) -> list[Receipt]:
        """Verify the raw bytes of `request` and parse its receipts. A malformed event is an "unreadable" receipt."""
        raise UnverifiedReceipt("this channel does not support receipts.")

    async def close(self) -> None:
        """Release connections. The channel may be used again afterwards, on another event loop."""
