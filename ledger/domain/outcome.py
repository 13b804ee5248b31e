"""The result that a channel returns for one attempt."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal, get_args

MAX_DETAIL_CHARS = 500
_INVALID_CODE_CHARS = re.compile(r"[^A-Za-z0-9._:-]+")


class OutcomeKind(StrEnum):
    ACCEPTED = "accepted"
    DUPLICATE = "duplicate"
    TRANSIENT = "transient"
    RATE_LIMITED = "rate-limited"
    CHANNEL_FAULT = "channel-fault"
    UNCERTAIN = "uncertain"
    INVALID_ADDRESS = "invalid-address"
    MAILBOX_FULL = "mailbox-full"
    UNDELIVERABLE = "undeliverable"
    CONTENT_REJECTED = "content-rejected"
    OPTED_OUT = "opted-out"
    POLICY = "policy"


ACCEPTED_OUTCOMES = frozenset({OutcomeKind.ACCEPTED, OutcomeKind.DUPLICATE})
RETRYABLE_OUTCOMES = frozenset({OutcomeKind.TRANSIENT, OutcomeKind.RATE_LIMITED, OutcomeKind.CHANNEL_FAULT})
DEAD_LETTER_OUTCOMES = frozenset(
    {OutcomeKind.INVALID_ADDRESS, OutcomeKind.MAILBOX_FULL, OutcomeKind.UNDELIVERABLE, OutcomeKind.CONTENT_REJECTED}
)

# The party that a failure concerns. Its effects reach no other party.
Party = Literal["message", "recipient", "destination", "channel"]
PARTIES: tuple[Party, ...] = get_args(Party)
_PARTY_BY_FINAL_OUTCOME: frozendict[OutcomeKind, Party] = frozendict(
    {
        OutcomeKind.INVALID_ADDRESS: "recipient",
        OutcomeKind.MAILBOX_FULL: "recipient",
        OutcomeKind.UNDELIVERABLE: "recipient",
        OutcomeKind.OPTED_OUT: "recipient",
        OutcomeKind.CONTENT_REJECTED: "message",
        OutcomeKind.POLICY: "message",
    }
)


@dataclass(slots=True)
class Outcome:
    """The result of an attempt. Every kind except accepted, duplicate and uncertain means that the sink has no copy.

    `code` and `provider_id` are stored in the log permanently, so they must contain no personal data or secret. Put the
    provider's message in `detail`, which can be erased. `retry_after` is the delay that the provider requested, in
    seconds.

    Set `blocks_address` to False if an invalid address or opt-out is too uncertain to suppress later messages.
    `all_categories` marks an opt-out from every category, such as an SMS STOP, and not only from this message's.

    `party` is the party at fault. If it is None, `resolve_party` infers it. Failures with the same `breaker_key`,
    such as the mail domain that blocks the sender, count once towards the channel's breaker. It is never stored.
    """

    kind: OutcomeKind
    code: str | None = None
    detail: str | None = None
    provider_id: str | None = None
    retry_after: float | None = None
    blocks_address: bool = True
    all_categories: bool = False
    party: Party | None = None
    breaker_key: str | None = None

    def __post_init__(self) -> None:
        if type(self.kind) is not OutcomeKind:
            self.kind = OutcomeKind(self.kind)
        if self.party is not None and self.party not in PARTIES:
            raise ValueError(f"party: {self.party!r} is not one of {', '.join(PARTIES)}")

    def with_detail(self, detail: str) -> Outcome:
        return replace(self, detail=detail)

    @classmethod
    def accepted(cls, provider_id: str | None = None) -> Outcome:
        return cls(OutcomeKind.ACCEPTED, provider_id=provider_id)

    @classmethod
    def duplicate(cls, provider_id: str | None = None) -> Outcome:
        return cls(OutcomeKind.DUPLICATE, provider_id=provider_id)

    @classmethod
    def transient(
        cls, code: str, detail: str | None = None, *, retry_after: float | None = None, party: Party | None = None
    ) -> Outcome:
        return cls(OutcomeKind.TRANSIENT, code, detail, retry_after=retry_after, party=party)

    @classmethod
    def rate_limited(
        cls, code: str, detail: str | None = None, *, retry_after: float | None = None, party: Party | None = None
    ) -> Outcome:
        return cls(OutcomeKind.RATE_LIMITED, code, detail, retry_after=retry_after, party=party)

    @classmethod
    def channel_fault(cls, code: str, detail: str | None = None, *, party: Party | None = None) -> Outcome:
        return cls(OutcomeKind.CHANNEL_FAULT, code, detail, party=party)

    @classmethod
    def uncertain(cls, code: str, detail: str | None = None, *, party: Party | None = None) -> Outcome:
        return cls(OutcomeKind.UNCERTAIN, code, detail, party=party)

    @classmethod
    def invalid_address(cls, code: str, detail: str | None = None, *, blocks_address: bool = True) -> Outcome:
        return cls(OutcomeKind.INVALID_ADDRESS, code, detail, blocks_address=blocks_address)

    @classmethod
    def mailbox_full(cls, code: str, detail: str | None = None) -> Outcome:
        return cls(OutcomeKind.MAILBOX_FULL, code, detail)

    @classmethod
    def undeliverable(cls, code: str, detail: str | None = None) -> Outcome:
        return cls(OutcomeKind.UNDELIVERABLE, code, detail)

    @classmethod
    def content_rejected(cls, code: str, detail: str | None = None) -> Outcome:
        return cls(OutcomeKind.CONTENT_REJECTED, code, detail)

    @classmethod
    def opted_out(cls, code: str, detail: str | None = None, *, all_categories: bool = False) -> Outcome:
        return cls(OutcomeKind.OPTED_OUT, code, detail, all_categories=all_categories)

    @classmethod
    def policy(cls, code: str, detail: str | None = None) -> Outcome:
        return cls(OutcomeKind.POLICY, code, detail)


def resolve_party(kind: OutcomeKind, reported_party: Party | None, has_destination: bool) -> Party | None:
    """Return the party at fault for an outcome of `kind`, or None if it was accepted or the party is unknown.

    Without a `reported_party`, a failure at a destination concerns that destination, and never the whole channel.
    """
    if kind in ACCEPTED_OUTCOMES:
        return None
    if party := reported_party or _PARTY_BY_FINAL_OUTCOME.get(kind):
        return party
    if has_destination:
        return "destination"
    return "channel" if kind is OutcomeKind.CHANNEL_FAULT else None


def clean_code(code: object) -> str | None:
    """Return `code` truncated to 64 characters, with each run of invalid ones replaced by "-". None if it is empty."""
    return None if code is None else _INVALID_CODE_CHARS.sub("-", str(code)[:64]) or None


def clean_text(text: object, max_chars: int = MAX_DETAIL_CHARS) -> str | None:
    """Return untrusted `text` as one printable line that is safe for any database and terminal. None if it is empty."""
    if text is None:
        return None
    truncated = str(text)[:max_chars]
    if not truncated.isprintable():
        truncated = " ".join("".join(char if char.isprintable() else " " for char in truncated).split())
    return truncated or None
