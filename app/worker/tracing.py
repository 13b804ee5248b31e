"""OpenTelemetry: a notification stores the caller's trace context, and each attempt is a child span of it."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import replace

lazy from opentelemetry import trace
lazy from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Notification
from sendbook.ledger.domain.outcome import ACCEPTED_OUTCOMES, Outcome, clean_code

type ChannelMethod = Callable[[Message], Awaitable[Outcome | None]]
# OpenTelemetry is optional. It is used only if the program has imported this module, since otherwise it has no traces.
_TRACE_MODULE = "opentelemetry.trace"


def get_current_traceparent() -> str | None:
    """Return the W3C traceparent of the current span, or None if there is none."""
    module = sys.modules.get(_TRACE_MODULE)
    if module is None or not (context := module.get_current_span().get_span_context()).is_valid:
        return None
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"


def attach_current_trace(notification: Notification) -> Notification:
    """Return `notification` with the current span's traceparent, unless it has one or there is no span."""
    if _TRACE_MODULE in sys.modules and notification.traceparent is None and (traceparent := get_current_traceparent()):
        return notification.model_copy(update={"traceparent": traceparent})
    return notification


def call_with_trace(method: ChannelMethod, message: Message) -> Awaitable[Outcome | None]:
    """Call a channel's `send` or `lookup`, within a span if `message` belongs to a trace."""
    return _call_in_span(method, message) if message.traceparent and _TRACE_MODULE in sys.modules else method(message)


async def _call_in_span(method: ChannelMethod, message: Message) -> Outcome | None:
    with trace.get_tracer("sendbook").start_as_current_span(
        f"{method.__name__} {message.channel}",
        TraceContextTextMapPropagator().extract({"traceparent": message.traceparent or ""}),
        trace.SpanKind.CLIENT,
        {"sendbook.id": message.id, "sendbook.channel": message.channel, "sendbook.attempt": message.attempt},
        # An exception's message can hold an address or a credential.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            outcome = await method(replace(message, traceparent=get_current_traceparent() or message.traceparent))
        except BaseException as error:
            span.set_attribute("sendbook.outcome", "uncertain")
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
            raise
        if isinstance(outcome, Outcome):
            span.set_attribute("sendbook.outcome", str(outcome.kind))
            if outcome.kind not in ACCEPTED_OUTCOMES:
                span.set_status(trace.StatusCode.ERROR, clean_code(outcome.code))
        return outcome
