"""A fake provider, and helpers that drive a ledger."""

from sendbook import Outcome
from sendbook.channels import FunctionChannel


class FakeProvider:
    """The provider behind a function channel. Returns each key's scripted outcomes in order, and then `default`."""

    def __init__(self):
        self.messages = []
        self.scripts = {}
        self.default = Outcome.accepted()

    async def send(self, message):
        self.messages.append(message)
        script = self.scripts.get(message.key)
        return script.pop(0) if script else self.default

    def script_outcomes(self, key, *outcomes):
        self.scripts.setdefault(key, []).extend(outcomes)

    def make_channel(self, **settings):
        return FunctionChannel(function=self.send, **settings)

    @property
    def keys(self):
        return [message.key for message in self.messages]


def list_event_types(ledger, id, **options):
    return [line.type for line in ledger.history(id, **options)]


def drain_with_retries(ledger, clock, rounds=5, step="5h"):
    """Drain, and then advance `clock` by `step` and drain again, `rounds` times. The default covers any backoff."""
    for _ in range(rounds):
        ledger.work(drain=True)
        clock.advance(step)
    ledger.work(drain=True)
