import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from sendbook import Outcome
from tests.support.ledgers import drain_with_retries
from tests.web.helpers import NOTIFICATION, make_notification, sqlite_only

CLIENT_TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture
def get_finished_spans(monkeypatch):
    exporter, tracer_provider = InMemorySpanExporter(), TracerProvider()
    tracer_provider.add_span_processor(SimpleSpanProcessor(exporter))
    # `trace.set_tracer_provider` works only once per process.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", tracer_provider)
    return exporter.get_finished_spans


def test_each_attempt_span_is_child_of_sending_span(ledger, provider, clock, get_finished_spans):
    provider.script_outcomes("order-1", Outcome.transient("http-503"))
    with trace.get_tracer("shop").start_as_current_span("checkout") as checkout:
        id = ledger.send(NOTIFICATION).id
    ledger.send(make_notification("untraced"))
    drain_with_retries(ledger, clock, rounds=1)
    _, first, second = get_finished_spans()
    assert [span.parent.span_id for span in (first, second)] == [checkout.get_span_context().span_id] * 2
    assert (first.name, first.status.is_ok, second.status.is_ok) == ("send email", False, True)
    expected_attributes = {"id": id, "channel": "email", "attempt": 2, "outcome": "accepted"}
    assert dict(second.attributes) == {f"sendbook.{name}": value for name, value in expected_attributes.items()}
    propagated_traceparent = provider.messages[-1].traceparent
    assert propagated_traceparent.startswith(f"00-{second.context.trace_id:032x}-{second.context.span_id:016x}-")


@sqlite_only
def test_channel_exception_message_is_not_recorded_on_span(open_ledger, get_finished_spans):
    def raise_error(message):
        raise ValueError(f"no route to {message.to}")

    ledger = open_ledger(channels={"email": raise_error})
    ledger.send(make_notification("k", traceparent=CLIENT_TRACEPARENT))
    ledger.work(drain=True)
    [span] = get_finished_spans()
    assert span.attributes["sendbook.outcome"] == "uncertain"
    assert NOTIFICATION["to"] not in span.to_json()


@sqlite_only
def test_traceparent_header_reaches_channel_without_tracer_provider(api, ledger, provider):
    api.post("/v1/notifications", json=make_notification("one"), headers={"traceparent": CLIENT_TRACEPARENT})
    api.post("/v1/notifications", json=[make_notification("batch")], headers={"traceparent": CLIENT_TRACEPARENT})
    api.post("/v1/notifications", json=make_notification("garbled"), headers={"traceparent": "x" * 200})
    ledger.work(drain=True)
    traceparents = {message.key: message.traceparent for message in provider.messages}
    assert traceparents == {"one": CLIENT_TRACEPARENT, "batch": CLIENT_TRACEPARENT, "garbled": None}
