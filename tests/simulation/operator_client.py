"""The simulated operator. Each command is recorded with its result, so that its effect can be checked."""

from contextlib import suppress
from itertools import count

from sendbook import Conflict, IllegalTransition
from tests.simulation.process import Process
from tests.simulation.settings import MAX_REBUILD_EVENTS, SHARED_CHANNEL_NAMES, TENANTS
from tests.simulation.suppression_model import OPERATOR_SOURCES


class Operator(Process):
    def __init__(self, simulation):
        super().__init__(simulation)
        self._actors = (f"operator{number}" for number in count())
        self._bulk_preview = None

    def cancel_delivery(self):
        if id := self._choose_recent_delivery():
            self.history.cancels[id].append(self._run_command("cancel", id=id))

    def retry_delivery(self):
        random = self.random
        if id := self._choose_recent_delivery():
            options = random.choice(({}, {}, {"new_copy": True}, {"to": f"new{random.randrange(10**6)}@example.test"}))
            if options:
                self.history.new_copy_requests.add(id)
            command_key = random.choice((None, "a", "b"))
            with suppress(IllegalTransition, Conflict):
                for _ in range(random.choice((1, 1, 2))):
                    self._run_command("retry", id=id, command_key=command_key, **options)

    def cancel_and_retry_scheduled_delivery(self):
        """Cancel a delivery whose `send_at` has not come yet, and undo that with a retry."""
        application, confirmed_ids = self.simulation.application, self.history.confirmed_ids
        now = application.get_future_time(0)
        recent = application.notifications[-6 * self.scale.batch_size :]
        if keys := [item["key"] for item in recent if item.get("send_at", now) > now and item["key"] in confirmed_ids]:
            id = confirmed_ids[self.random.choice(keys)][0]
            self.history.cancels[id].append(self._run_command("cancel", id=id))
            with suppress(IllegalTransition):
                self._run_command("retry", id=id, command_key=None)

    def preview_bulk_command(self):
        random = self.random
        name = random.choice(("retry_all", "retry_all", "cancel_all"))
        filters = {"channel": random.choice((None, *SHARED_CHANNEL_NAMES)), "limit": 4 + self.scale.batch_size // 20}
        with self._observe_call("preview", name=name, filters=filters) as call:
            call.result = getattr(self.ledger, name)(preview=True, **filters)
        self._bulk_preview = call

    def confirm_bulk_command(self):
        """Run the command that was previewed last. It may be confirmed again later, as by a second click."""
        if preview := self._bulk_preview:
            name, filters = preview.arguments["name"], preview.arguments["filters"]
            self._run_command(name, {"preview": preview}, **filters, position=preview.result.position)
            if self.random.random() < 0.6:
                self._bulk_preview = None

    def suppress_recipient(self):
        random = self.random
        to = self._choose_recipient(random.choice(SHARED_CHANNEL_NAMES))
        self._run_command("suppress", to=to, **self._choose_suppression_scope(), source=random.choice(OPERATOR_SOURCES))

    def lift_suppressions(self):
        """Lift a few of the listed suppressions, and a scope that may have none."""
        random, listed = self.random, list(self.ledger.suppressions(limit=20))
        requests = [{"to": self._choose_recipient(), **self._choose_suppression_scope()}]
        for entry in random.sample(listed, min(2, len(listed))):
            if entry.to:
                fields = ("to", "tenant", "category", *random.choice(((), ("source",), ("medium", "channel"))))
                requests.append({name: getattr(entry, name) for name in fields})
        for request in requests:
            self._run_command("unsuppress", **request)

    def pause_channel(self, channel=None):
        self._run_command("pause", channel=channel or self.random.choice((*SHARED_CHANNEL_NAMES, "*", "*", "*")))

    def resume_channels(self):
        for channel in self.random.sample((*SHARED_CHANNEL_NAMES, "*"), len(SHARED_CHANNEL_NAMES) + 1):
            self._run_command("resume", channel=channel)

    def erase_recipient(self):
        subject = {"to": self._choose_recipient(), "tenant": self.random.choice((None, *TENANTS))}
        position = None
        if self.random.random() < 0.5:
            position = self.ledger.erase(**subject, preview=True).position
            self.simulation.run_interleaved_actions(1)
        self._run_command("erase", **subject, position=position)

    def rebuild_views(self):
        self.ledger.rebuild(None if self.simulation.get_head_position() < MAX_REBUILD_EVENTS else "schedule")

    def _run_command(self, name, context=frozendict(), /, **arguments):
        """Call the Ledger's method `name` with `arguments`. Return the ObservedCall, which also has `context`."""
        actor = next(self._actors)
        with self._observe_call(name, **arguments, **context, actor=actor) as call:
            self.history.calls_by_actor[actor] = call
            call.result = getattr(self.ledger, name)(**arguments, actor=actor)
        return call

    def _choose_suppression_scope(self):
        random = self.random
        reach = ({}, {}, {"medium": random.choice(("email", "sms"))}, {"channel": random.choice(SHARED_CHANNEL_NAMES)})
        return self._choose_scope() | random.choice(reach)

    def _choose_recent_delivery(self):
        """Return the ID of a delivery that is probably still open, or None."""
        recent_ids = self.history.logged_ids[-6 * self.scale.batch_size :]
        return self.random.choice(recent_ids) if recent_ids else None
