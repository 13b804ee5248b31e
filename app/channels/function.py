"""A channel that wraps a plain function."""

import inspect
from collections.abc import Callable
from datetime import timedelta
from enum import Enum
from typing import Any, override

from sendbook.channels.base import Channel
from sendbook.channels.settings import PositiveDuration
from sendbook.channels.threads import run_in_thread
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.outcome import Outcome
from sendbook.ledger.domain.retry import Promises
from sendbook.ledger.domain.times import Duration, to_ms


async def _call_function(function: Callable[[Message], Any], message: Message) -> object:
    result = function(message) if inspect.iscoroutinefunction(function) else await run_in_thread(function, message)
    # A lambda may return a coroutine, and so may an async function that omits its last `await`.
    while inspect.isawaitable(result):
        result = await result
    return result


def _convert_to_outcome(function: Callable[[Message], Any], result: object) -> Outcome:
    if isinstance(result, Outcome):
        return result
    if result is None or result is True:
        return Outcome.accepted()
    # A member of a string enum, such as an OutcomeKind, is a status and not a provider ID.
    if isinstance(result, str) and not isinstance(result, Enum):
        return Outcome.accepted(result or None)
    if result is False:
        return Outcome.uncertain("returned-false", "The function returned False. Return an Outcome to say why.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return Outcome.channel_fault("generator", "The function is a generator, so none of it ran. Remove its yield.")
    # The value itself is omitted, because it may contain the message or a credential.
    detail = (
        f"The function returned a value of type {type(result).__name__}, which does not show whether the message was "
        "sent. Return None, True or the provider's ID as a string for success, or an Outcome."
    )
    return Outcome.uncertain("unexpected-return", detail, party="channel")


class FunctionChannel(Channel):
    """Calls `function` with each Message: on the worker's event loop if it is async, and otherwise on a thread.

    It may return an Outcome. None and True mean accepted, a string means accepted with that provider ID, and anything
    else is uncertain. `lookup_function` returns the same values, except that a falsy one means "not found".
    """

    function: Callable[[Message], Any]
    lookup_function: Callable[[Message], Any] | None = None
    deduplicates_for: PositiveDuration | None = None
    expects_repeats: bool = False
    collapses: bool = False
    confirms: bool = False
    settles_in: Duration = timedelta(0)

    @property
    @override
    def promises(self) -> Promises:
        return Promises(
            deduplicates_for_ms=to_ms(self.deduplicates_for) if self.deduplicates_for else 0,
            expects_repeats=self.expects_repeats,
            collapses=self.collapses,
            looks_up=self.lookup_function is not None,
            confirms=self.confirms,
            settles_in_ms=to_ms(self.settles_in),
        )

    @override
    async def send(self, message: Message) -> Outcome:
        return _convert_to_outcome(self.function, await _call_function(self.function, message))

    @override
    async def lookup(self, message: Message) -> Outcome | None:
        if self.lookup_function is None:
            return await super().lookup(message)
        # An empty search result is no proof of acceptance.
        result = await _call_function(self.lookup_function, message)
        return _convert_to_outcome(self.lookup_function, result) if result else None
