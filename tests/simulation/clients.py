"""The simulated clients of the ledger: an application that sends, and providers that post receipts."""

from contextlib import suppress
from datetime import UTC, datetime
from itertools import count

from sendbook import Conflict, PartlyRefused, SentMany
from tests.simulation.process import Process
from tests.simulation.settings import CHANNELS, SHARED_CHANNEL_NAMES, STEP_TIMEOUT_MS, TENANTS, URL_CHANNEL
from tests.simulation.sink import PendingReceipt
from tests.support.raw_database import open_raw_connection

_ADDRESS_CHANNEL_NAMES = tuple(name for name in SHARED_CHANNEL_NAMES if name != URL_CHANNEL)
_UNLIMITED_CHANNEL_NAMES = tuple(name for name in _ADDRESS_CHANNEL_NAMES if not CHANNELS[name].rate_limit)


class Application(Process):
    def __init__(self, simulation):
        super().__init__(simulation)
        self._keys = (f"n{number}" for number in count())
        self.notifications, self.inbox_notifications = [], []

    def send_batch(self):
        max_size = self.simulation.max_batch_size
        size = self.random.randint(1 + max_size // 2, max_size)
        self.send_notifications([self._make_notification() for _ in range(size)])

    def build_notification(self, **fields):
        key = next(self._keys)
        return {"key": key, "body": key, **fields}

    def send_notifications(self, notifications):
        self.notifications += notifications
        self._submit_notifications(notifications)

    def send_duplicates(self):
        """Send some recent notifications again, whether or not they were confirmed."""
        if recent := self.notifications[-2 * self.scale.batch_size :]:
            self._submit_notifications(self.random.sample(recent, 1 + len(recent) // 20))

    def send_conflicting_content(self):
        """Reuse a confirmed key with other content. Prefer the key of a notification to an erased address."""
        if not self.notifications:
            return
        erased_addresses = {call.arguments["to"] for call in self.history.calls["erase"]}
        candidates = [item for item in self.notifications if item.get("to") in erased_addresses]
        prefers_erased = candidates and self.random.random() < 0.7
        notification = self.random.choice(candidates if prefers_erased else self.notifications)
        if notification["key"] in self.history.confirmed_ids:
            with self._observe_call("conflicting send", key=notification["key"]) as call, suppress(Conflict):
                call.result = self.ledger.send({**notification, "body": "other content"})

    def send_in_transaction(self):
        # An erasure can delete an inbox row without an event, so this address is never erased.
        notification = self._make_simple_notification() | {"to": "inbox@example.test"}
        self.inbox_notifications.append(notification)
        with open_raw_connection(self.simulation.db) as connection:
            sent = self.ledger.send(notification, connection=connection)
        self.history.record_confirmation(notification, sent.id, is_in_log=False)

    def get_future_time(self, delay_ms):
        return datetime.fromtimestamp((self.simulation.clock.now_ms + delay_ms) // 1000, UTC)

    def _submit_notifications(self, notifications):
        results = SentMany()
        with suppress(PartlyRefused):
            self.ledger.send_many(notifications, results)
        for notification, sent in zip(notifications, results, strict=True):
            self.history.record_confirmation(notification, sent.id)
            self.history.send_results[notification["key"]].append(sent.duplicate)

    def _make_notification(self):
        is_complex = self.random.random() < self.scale.complex_fraction
        return self._make_complex_notification() if is_complex else self._make_simple_notification()

    def _make_simple_notification(self):
        # Addresses recur, so that later deliveries meet the evidence that earlier ones produced.
        to = f"person{self.random.randrange(max(100, self.scale.delivery_count // 12))}@example.test"
        return self.build_notification(channel=self.random.choice(_UNLIMITED_CHANNEL_NAMES), to=to)

    def _make_complex_notification(self):
        random, key = self.random, next(self._keys)
        fields = {"key": key, "body": key}
        channels = random.sample(SHARED_CHANNEL_NAMES, 3)
        targets = [{"channel": channel, "to": self._choose_recipient(channel)} for channel in channels]
        if random.random() < 0.3:
            fields |= {"targets": targets[: random.randint(2, 3)], "fallback": random.random() < 0.8}
            fields["fallback_if_uncertain"] = fields["fallback"] and random.random() < 0.3
            if fields["fallback"] and random.random() < 0.3:
                targets[0]["timeout"] = f"{STEP_TIMEOUT_MS}ms"
        else:
            fields |= targets[0]
        if random.random() < 0.35:
            fields["ordering_key"] = f"group{random.randrange(self.scale.batch_size)}"
            fields["sequence"] = random.choice((0, random.randrange(9)))
        if random.random() < 0.15:
            fields["send_at"] = self.get_future_time(random.randint(1_000, 60_000))
        if random.random() < 0.25:
            fields["expires_at"] = self.get_future_time(random.randint(61_000, 120_000))
        return fields | self._choose_scope() | {"priority": random.choice((0, 0, 5))}


class Providers(Process):
    def __init__(self, simulation):
        super().__init__(simulation)
        self._opt_outs = []

    def queue_keyword_receipt(self):
        """Queue a receipt for a recipient's STOP or START, which names an address and a channel but no message."""
        random = self.random
        if self._opt_outs and random.random() < 0.5:
            fields = self._opt_outs[-1] | {"kind": random.choice(("opted-in", "opted-in", "opted-out"))}
            if random.random() < 0.3:
                fields |= {"channel": random.choice(_ADDRESS_CHANNEL_NAMES), "tenant": random.choice(TENANTS)}
        else:
            channel, tenant = random.choice(_ADDRESS_CHANNEL_NAMES), random.choice((None, None, *TENANTS))
            fields = {"kind": "opted-out", "channel": channel, "to": self._choose_recipient(), "tenant": tenant}
            self._opt_outs.append(fields)
        self.simulation.sink.pending_receipts.append(PendingReceipt(fields, None))

    def post_receipts(self):
        """Post pending receipts in random order. They stay pending until the ledger confirms them."""
        pending = self.simulation.sink.pending_receipts
        self.random.shuffle(pending)
        if chunk := pending[: self.scale.batch_size]:
            with self._observe_call("receipts", receipts=chunk) as call:
                call.result = self.ledger.receipts([receipt.fields for receipt in chunk])
            del pending[: len(chunk)]
