"""Six hours of traffic for two tenants, on an accelerated clock. Every attempt is an HTTP request to a local sink."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import count
from random import Random
from typing import Any, override

from sendbook.channels.base import Channel
from sendbook.channels.webhook import Webhook
from sendbook.client import Ledger
from sendbook.ledger.domain.retry import Promises
from sendbook.testing.sink import DROP, ScriptedSink, SinkReply, SinkRequest

_STEP_DURATION = timedelta(minutes=10)
_STEP_COUNT = 36
# The clock advances one step at a time, so a retry that was due any earlier would show as queue lag.
_RETRY_AFTER_HEADERS = frozendict({"retry-after": str(_STEP_DURATION.seconds - 2)})
_ORDERS_OUTAGE_STEPS = range(23, 29)
_WAREHOUSE_OUTAGE_STEPS = range(_STEP_COUNT - 3, _STEP_COUNT)

# The demo tells the user to search for this address.
UNDELIVERED_ADDRESS = "customer-1042@example.com"
_INVALID_ADDRESSES = frozenset({UNDELIVERED_ADDRESS, "customer-1107@example.com", "+12025550113"})
_FULL_MAILBOX_ADDRESS = "customer-1131@example.com"
_OPT_OUT_ADDRESS = "customer-1077@example.com"
_LOST_RESPONSE_ADDRESS = "customer-1200@example.com"


class _ProviderWebhook(Webhook):
    """Simulates an email or SMS channel: it uses an address, has receipts and does not deduplicate."""

    @property
    @override
    def promises(self) -> Promises:
        return Promises(confirms=True)

    @property
    @override
    def uses_address(self) -> bool:
        return True


class TrafficSimulation:
    """Generates the notifications, and acts as their providers through `sink`."""

    def __init__(self, sink: ScriptedSink) -> None:
        self._sink, self._random, self._order_numbers = sink, Random(7), count(5000)
        self._clock_lag = _STEP_DURATION * _STEP_COUNT
        self._unavailable_path: str | None = None
        self._pending_receipts: list[dict[str, str]] = []
        self._request_counts = Counter[str | None]()
        sink.default = self._handle_request

    def get_time(self) -> float:
        """Return the simulated Unix time, which starts six hours behind real time and has caught up after `run`."""
        return time.time() - self._clock_lag.total_seconds()

    def build_channels(self) -> dict[str, Channel]:
        definitions: dict[str, tuple[type[Webhook], dict[str, Any]]] = {
            "email": (_ProviderWebhook, {"retry": {"max_uncertain_resends": 0}}),
            "sms": (_ProviderWebhook, {}),
            # Few attempts and no circuit breaker, so that a short outage produces dead letters.
            "orders": (Webhook, {"retry": {"max_attempts": 3}, "breaker": {"failures": 0}}),
            "warehouse": (Webhook, {"breaker": {"failures": 5, "cooldown": "5m"}}),
        }
        return {
            name: channel_class.model_validate({"url": f"{self._sink.url}/{name}", "concurrency": 4, **settings})
            for name, (channel_class, settings) in definitions.items()
        }

    def run(self, ledger: Ledger) -> None:
        interrupted = threading.Event()
        for step in range(_STEP_COUNT):
            self._unavailable_path = _get_unavailable_path(step)
            if step == _STEP_COUNT - 1:
                ledger.pause("sms", actor="on-call", reason="Moving to a new sender number")
            ledger.send_many([*self._generate_baseline(step), *self._generate_incidents(step)])
            ledger.work(drain=True, stop=interrupted)
            if interrupted.is_set():
                # The worker handles Ctrl-C by setting `stop`, and does not propagate it.
                raise KeyboardInterrupt
            self._clock_lag -= _STEP_DURATION * 0.02
            self._record_pending_receipts(ledger)
            if step == 20:
                ledger.receipt(kind="opted-out", id="newsletter-10", tenant="shop")
            self._clock_lag -= _STEP_DURATION * 0.98

    def _generate_baseline(self, step: int) -> Iterator[dict[str, Any]]:
        """Yield the ordinary notifications of `step`. Their volume grows over time."""
        load_factor = 0.6 + step / _STEP_COUNT
        for channel, base_count, kind in (
            ("email", 12, "order-confirmed"),
            ("sms", 4, "out-for-delivery"),
            ("orders", 7, "order-paid"),
            ("warehouse", 4, "pick-list"),
        ):
            for _ in range(round(base_count * load_factor * self._random.uniform(0.6, 1.3))):
                to = {
                    "email": f"customer-{self._random.randrange(2000, 2400)}@example.com",
                    "sms": f"+120255501{self._random.randrange(20, 100)}",
                }.get(channel)
                tenant = self._random.choice(("shop", "shop", "market"))
                yield self._build_notification(channel, to, kind, tenant=tenant)

    def _generate_incidents(self, step: int) -> Iterator[dict[str, Any]]:
        """Yield the notifications of `step` that show an opt-out, a bounce, a lost response or a scheduled send."""
        if step in (10, 30):
            key = f"newsletter-{step}"
            yield self._build_notification("email", _OPT_OUT_ADDRESS, "newsletter", key=key, category="news")
        if step in (31, 33):
            kind = "order-confirmed" if step == 31 else "password-reset"
            for to in sorted(_INVALID_ADDRESSES):
                yield self._build_notification("email" if "@" in to else "sms", to, kind)
        if step == 27:
            yield self._build_notification("email", _FULL_MAILBOX_ADDRESS, "invoice", tenant="market")
        if step == 32:
            yield self._build_notification("email", _LOST_RESPONSE_ADDRESS, "invoice")
        if step == 34:
            tomorrow = datetime.now(UTC) + timedelta(days=1)
            yield self._build_notification("email", "customer-1300@example.com", "review-request", send_at=tomorrow)

    def _build_notification(self, channel: str, to: str | None, kind: str, **overrides: Any) -> dict[str, Any]:
        ref = f"order-{next(self._order_numbers)}"
        defaults = {"key": f"{ref}/{kind}", "tenant": "shop", "data": {"to": to, "kind": kind, "order": ref}}
        if channel == "email":
            defaults["subject"] = f"{kind.replace('-', ' ').capitalize()} ({ref})"
        return {"channel": channel, "to": to, "kind": kind, "ref": ref, **defaults, **overrides}

    def _handle_request(self, request: SinkRequest) -> SinkReply:
        data = request.json()
        to = data["to"]
        self._request_counts[request.id] += 1
        is_first_attempt = self._request_counts[request.id] == 1
        if request.path == self._unavailable_path:
            return SinkReply(503, _RETRY_AFTER_HEADERS, "Down for maintenance")
        if is_first_attempt and to == _LOST_RESPONSE_ADDRESS:
            return DROP
        if is_first_attempt and (to == UNDELIVERED_ADDRESS or _is_rate_limited(data)):
            return SinkReply(429, _RETRY_AFTER_HEADERS, "Too many requests")
        if to and request.id:
            self._pending_receipts.append({"id": request.id, **_build_receipt_fields(to)})
        return SinkReply(headers={"x-request-id": f"msg-{(request.id or '')[:10]}"})

    def _record_pending_receipts(self, ledger: Ledger) -> None:
        receipts, self._pending_receipts = self._pending_receipts, []
        ledger.receipts(receipts)


def _get_unavailable_path(step: int) -> str | None:
    if step in _ORDERS_OUTAGE_STEPS:
        return "/orders"
    return "/warehouse" if step in _WAREHOUSE_OUTAGE_STEPS else None


def _is_rate_limited(data: dict[str, str]) -> bool:
    """Select by order number and not at random: requests arrive in any order, and every run must be the same."""
    return data["kind"] != "newsletter" and int(data["order"].removeprefix("order-")) % 41 == 0


def _build_receipt_fields(to: str) -> dict[str, str]:
    if to == _FULL_MAILBOX_ADDRESS:
        return {"kind": "bounced", "cause": "undeliverable", "code": "5.2.2", "detail": f"<{to}>: mailbox is full"}
    if to not in _INVALID_ADDRESSES:
        return {"kind": "delivered"}
    code, detail = ("5.1.1", f"550 <{to}>: no such user") if "@" in to else ("30005", "Unknown handset")
    return {"kind": "bounced", "cause": "invalid-address", "code": code, "detail": detail}
