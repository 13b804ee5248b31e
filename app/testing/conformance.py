"""The contract tests for channels. Subclass ChannelConformance in a pytest module, and implement `provider`."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from sendbook.channels.base import Channel, ReceiptRequest, UnverifiedReceipt
from sendbook.channels.redaction import redact_secrets
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Notification
from sendbook.ledger.domain.outcome import (
    ACCEPTED_OUTCOMES,
    RETRYABLE_OUTCOMES,
    Outcome,
    OutcomeKind,
    clean_code,
    resolve_party,
)

_SAMPLE_CONTENT = frozendict(subject="Café ☕ order", body="Your order has shipped, Zoë.")
_MESSAGE_TTL_MS = 3_600_000
_REJECTION_OUTCOMES = frozenset(OutcomeKind) - ACCEPTED_OUTCOMES - {OutcomeKind.UNCERTAIN}


class Provider(Protocol):
    """A stub or a real server, with a `channel` that is configured to reach it and an address `to` that it accepts."""

    @property
    def channel(self) -> Channel: ...

    @property
    def to(self) -> str | None: ...

    def copies(self, handoff_key: str) -> int:
        """Return the number of accepted copies of the message with `handoff_key`."""

    def lose_next_reply(self) -> None:
        """Accept the next message, and close the connection without a response."""

    def refuse_next(self) -> None:
        """Reject the next message with a transient error, such as HTTP 503 or SMTP 451."""


def make_message(to: str | None = None, **fields: Any) -> Message:
    """Return the first attempt of a new message, for calling a channel directly. `fields` overrides any field."""
    id, now_ms = secrets.token_hex(16), time.time_ns() // 1_000_000
    defaults: dict[str, Any] = {
        "id": id,
        "handoff_key": id,
        "attempt": 1,
        "channel": "test",
        "key": f"key-{id[:8]}",
        "to": to,
        "recorded_at_ms": now_ms,
        "started_at_ms": now_ms,
        "expires_at_ms": now_ms + _MESSAGE_TTL_MS,
        **_SAMPLE_CONTENT,
    }
    return Message(**defaults | fields)


def run_on[T](channel: Channel, work: Callable[[], Awaitable[T]]) -> T:
    """Await `work()` on a new event loop and return its result. Close `channel` afterwards, as a worker does."""

    async def run_and_close() -> T:
        try:
            return await work()
        finally:
            await channel.close()

    return asyncio.run(run_and_close())


def send_once(channel: Channel, message: Message) -> Outcome:
    """Send `message` on a new event loop, close `channel`, and return the outcome."""
    return run_on(channel, lambda: channel.send(message))


def _assert_true(condition: bool, failure_message: str) -> None:
    """Fail unless `condition` holds. Unlike `assert`, this also runs under `python -O`."""
    if not condition:
        raise AssertionError(failure_message)


def _normalize_address(provider: Provider, to: str | None) -> str | None:
    """Return the address that the channel's `check` has the ledger store for `to`."""
    return provider.channel.check(to, Notification.parse({"key": "k", "channel": "test", "to": to, **_SAMPLE_CONTENT}))


def _make_provider_message(provider: Provider) -> Message:
    return make_message(_normalize_address(provider, provider.to))


def _assert_send(
    provider: Provider, message: Message, expected_kinds: frozenset[OutcomeKind], copy_count: int
) -> Outcome:
    """Send `message`, and check the outcome's kind, the provider's copy count and the fields that the log stores."""
    outcome = send_once(provider.channel, message)
    _assert_true(isinstance(outcome, Outcome), f"send() returned {type(outcome).__name__}; expected an Outcome")
    expected = " or ".join(sorted(expected_kinds))
    _assert_true(outcome.kind in expected_kinds, f"expected {expected}, and got {outcome.kind} ({outcome.code})")
    actual_count = provider.copies(message.handoff_key)
    _assert_true(actual_count == copy_count, f"the provider has {actual_count} copies, and should have {copy_count}")
    _assert_true(outcome.code == clean_code(outcome.code), "Outcome.code must be up to 64 letters, digits and . _ : -")
    for name, value in (("code", outcome.code), ("provider_id", outcome.provider_id)):
        if value:
            has_secret = redact_secrets(provider.channel, value) != value
            has_address = bool(message.to and message.to in value)
            failure_message = f"Outcome.{name} is stored permanently, so it must contain no secret and no address"
            _assert_true(not (has_secret or has_address), failure_message)
    return outcome


def _assert_lookup(provider: Provider, accepted_message: Message) -> None:
    """Check that the channel's lookup finds `accepted_message`, and does not find an unsent message."""
    channel = provider.channel
    outcome = run_on(channel, lambda: channel.lookup(accepted_message))
    is_accepted = outcome is not None and outcome.kind in ACCEPTED_OUTCOMES
    _assert_true(is_accepted, "lookup() did not find a message that the provider accepted")
    unsent_message = _make_provider_message(provider)
    outcome = run_on(channel, lambda: channel.lookup(unsent_message))
    _assert_true(outcome is None, "lookup() returned an outcome for an unsent message; expected None")


class ChannelConformance:
    """The tests that every channel must pass. Their names are public, so that subclasses can override or skip them."""

    def provider(self) -> AbstractContextManager[Provider]:
        """Return a context manager that yields a new provider for one test."""
        raise NotImplementedError

    def test_a_message_is_handed_over_once_and_the_channel_works_again_after_closing(self) -> None:
        with self.provider() as provider:
            for _ in range(2):
                _assert_send(provider, _make_provider_message(provider), ACCEPTED_OUTCOMES, copy_count=1)

    def test_sends_at_the_same_time_do_not_mix(self) -> None:
        with self.provider() as provider:
            channel, messages = provider.channel, [_make_provider_message(provider) for _ in range(8)]
            outcomes = run_on(channel, lambda: asyncio.gather(*map(channel.send, messages)))
            kinds = {outcome.kind for outcome in outcomes}
            _assert_true(kinds <= ACCEPTED_OUTCOMES, f"not every message was accepted: got {', '.join(sorted(kinds))}")
            copy_counts = [provider.copies(message.handoff_key) for message in messages]
            _assert_true(set(copy_counts) == {1}, f"not every message arrived once: the copy counts are {copy_counts}")

    def test_a_passing_refusal_is_retryable_and_is_not_retried_by_the_channel(self) -> None:
        with self.provider() as provider:
            provider.refuse_next()
            _assert_send(provider, _make_provider_message(provider), RETRYABLE_OUTCOMES, copy_count=0)

    def test_failure_of_one_recipient_is_not_attributed_to_the_channel(self) -> None:
        """Applies if the provider has `refuse_next_recipient()`, which rejects a message as for a full mailbox."""
        with self.provider() as provider:
            if (refuse_next_recipient := getattr(provider, "refuse_next_recipient", None)) is None:
                return
            refuse_next_recipient()
            message = _make_provider_message(provider)
            outcome = _assert_send(provider, message, _REJECTION_OUTCOMES, copy_count=0)
            has_destination = provider.channel.destination(message.to) is not None
            party = resolve_party(outcome.kind, outcome.party, has_destination)
            _assert_true(party == "recipient", f'expected the party "recipient", and got {party!r}')
            is_address_result = outcome.kind in (OutcomeKind.INVALID_ADDRESS, OutcomeKind.OPTED_OUT)
            failure_message = f"{outcome.kind} suppresses a valid address; expected mailbox-full or undeliverable"
            _assert_true(not (is_address_result and outcome.blocks_address), failure_message)
            _assert_send(provider, _make_provider_message(provider), ACCEPTED_OUTCOMES, copy_count=1)

    def test_a_lost_reply_is_uncertain_and_the_channel_keeps_its_promises_afterwards(self) -> None:
        with self.provider() as provider:
            capabilities, message = provider.channel.promises, _make_provider_message(provider)
            provider.lose_next_reply()
            _assert_send(provider, message, frozenset({OutcomeKind.UNCERTAIN}), copy_count=1)
            if capabilities.looks_up:
                _assert_lookup(provider, message)
            if capabilities.deduplicates_for_ms:
                message.attempt += 1
                _assert_send(provider, message, ACCEPTED_OUTCOMES, copy_count=1)

    def test_a_copy_that_an_operator_asks_for_is_not_taken_for_a_repeat(self) -> None:
        with self.provider() as provider:
            message = _make_provider_message(provider)
            _assert_send(provider, message, ACCEPTED_OUTCOMES, copy_count=1)
            message.handoff_key += "-2"
            _assert_send(provider, message, frozenset({OutcomeKind.ACCEPTED}), copy_count=1)

    def test_an_address_that_was_kept_stays_the_same_when_checked_again(self) -> None:
        with self.provider() as provider:
            address = _normalize_address(provider, provider.to)
            is_idempotent = _normalize_address(provider, address) == address
            _assert_true(is_idempotent, "check() changed an address that it had returned")
            _assert_true(
                provider.channel.check_address(provider.to) == address,
                "check() and check_address() returned different addresses, so a suppression would not match",
            )

    def test_a_receipt_with_no_proof_is_refused(self) -> None:
        with self.provider() as provider:
            channel, unsigned_request = provider.channel, ReceiptRequest(b'{"status": "delivered"}', {})
            try:
                run_on(channel, lambda: channel.read_receipts(unsigned_request))
            except UnverifiedReceipt:
                return
            raise AssertionError("read_receipts() did not raise UnverifiedReceipt")
