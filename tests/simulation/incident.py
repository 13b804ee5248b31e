"""A period in which the workers run at regular intervals and a few parties fail, so that isolation can be judged."""

from itertools import count, permutations
from math import inf

from tests.simulation.faults import build_fault
from tests.simulation.history import ObservedRound
from tests.simulation.settings import (
    CHANNELS,
    LEASE_MS,
    MAX_RETRY_DELAY_MS,
    MAX_STEP_BUDGET_MS,
    MAX_WAIT_ROUNDS,
    ROUND_MS,
    SHARED_CHANNEL_NAMES,
    SLOW_CHANNEL,
    STEP_TIMEOUT_MS,
    TENANTS,
    URL_CHANNEL,
)

_ROUND_COUNT = 30
# Healthy deliveries are sent before a fault is known, once it is, and when a lost claim is resent.
_HEALTHY_SEND_ROUNDS = (0, 2, 5, 10)
_RECOVERY_ROUND = 8
_MIN_DEADLINE_MS = (MAX_WAIT_ROUNDS + 1) * ROUND_MS
# These rounds follow the others and span more than an hour, which is the maximum time budget of a fallback step.
_LONG_ROUNDS_MS = (MAX_STEP_BUDGET_MS, *[ROUND_MS] * MAX_WAIT_ROUNDS)
_BREAKER_CHANNEL_NAMES = tuple(n for n in SHARED_CHANNEL_NAMES if CHANNELS[n].breaker.failures and n != URL_CHANNEL)


class Incident:
    def __init__(self, simulation):
        self._simulation, self._random, self._application = simulation, simulation.random, simulation.application
        self._workers = self._random.sample(simulation.workers, self._random.choice((1, 1, 2, 3)))
        self._names = (f"i{len(simulation.history.incidents)}x{number}" for number in count())
        # Fairness between tenants can mask a lack of isolation within one.
        self._tenants = self._random.choice((TENANTS, (None,)))
        self._faults, self._rounds, self._recovered_at_ms = [], [], {}

    def run_rounds(self):
        simulation, random = self._simulation, self._random
        self._recover_from_earlier_faults()
        simulation.history.incidents.append(self._rounds)
        initial_faults = self._start_faults()
        simulation.counts.update(f"incident: {fault.kind}" for fault in self._faults)
        simulation.sink.faults = list(self._faults)
        if len(channel_wide := list(filter(_is_channel_wide, initial_faults))) == 2:
            self._send_failing_chains(*channel_wide)
        for index in range(_ROUND_COUNT):
            if index in _HEALTHY_SEND_ROUNDS:
                self._application.send_notifications(
                    [*self._make_healthy_notifications(fault) for fault in initial_faults]
                )
            if index == _RECOVERY_ROUND:
                self._end_one_fault()
            self._run_round(ROUND_MS)
            simulation.run_client_action()
        if any(_is_channel_wide(fault) for fault in self._faults) and random.random() < 0.5:
            self._run_long_rounds()
        simulation.sink.faults = []
        simulation.operator.resume_channels()

    def _start_faults(self):
        random, channel_wide = self._random, [self._start_outage, self._start_pause]
        narrow = [
            *(self._fill_mailbox, self._remove_path, self._start_hang),
            *(self._create_backlog, self._send_poison_message),
        ]
        for start_fault in random.sample(channel_wide, random.choice((0, 1, 1, 2, 2))) + random.sample(narrow, 2):
            self._faults.append(start_fault())
        return list(self._faults)

    def _recover_from_earlier_faults(self):
        """Run all workers until every earlier stall, lease and retry delay has ended."""
        simulation = self._simulation
        for delay_ms in (0, 4 * LEASE_MS, MAX_RETRY_DELAY_MS):
            simulation.clock.advance_time(delay_ms)
            simulation.run_workers_until_idle(simulation.workers)
        for worker in simulation.workers:
            if worker not in self._workers:
                worker.release_deferred_leases()

    def _end_one_fault(self):
        """Let a party recover, so that the deliveries behind its breaker or its pause become healthy."""
        channel_wide = list(filter(_is_channel_wide, self._faults))
        others = [fault for fault in self._faults if fault.kind == "missing path"]
        # If two channels fail, one always recovers, so that a chain has a step to return to.
        if fault := self._random.choice(channel_wide if len(channel_wide) == 2 else [*channel_wide, *others, None]):
            self._simulation.sink.faults.remove(fault)
            # Until its next probe is due, an open breaker delays deliveries because of their own party's fault.
            breaker = CHANNELS[fault.channel].breaker
            cooldown_ms = breaker.cooldown.total_seconds() * 1000 if breaker.failures and fault.outcome else 0
            self._recovered_at_ms[fault.kind] = self._simulation.clock.now_ms + cooldown_ms
            if fault.kind == "pause":
                self._simulation.operator.resume_channels()

    def _run_round(self, duration_ms):
        simulation = self._simulation
        head_before, now_ms = simulation.get_head_position(), simulation.clock.now_ms
        self._faults = [fault for fault in self._faults if now_ms < self._recovered_at_ms.get(fault.kind, inf)]
        simulation.claimed_channels.clear()
        self._random.shuffle(self._workers)
        simulation.run_workers_until_idle(self._workers, with_maintenance=False)
        limited = frozenset(channel for channel in simulation.claimed_channels if CHANNELS[channel].rate_limit)
        head_after = simulation.get_head_position()
        self._rounds.append(ObservedRound(now_ms, head_before, head_after, (*self._faults,), limited))
        simulation.clock.advance_time(duration_ms)
        for worker in self._workers:
            worker.renew_leases()

    def _run_long_rounds(self):
        for duration_ms in (*_LONG_ROUNDS_MS, ROUND_MS):
            self._run_round(duration_ms)

    # Each of these starts a fault, sends the deliveries that it affects, and returns it.

    def _start_outage(self):
        channel = self._random.choice((*_BREAKER_CHANNEL_NAMES * 3, *SHARED_CHANNEL_NAMES))
        self._send_to([self._make_target(channel) for _ in range(6)])
        return build_fault(self._random, "outage", channel)

    def _start_pause(self):
        channel = self._random.choice(SHARED_CHANNEL_NAMES)
        self._simulation.operator.pause_channel(channel)
        return build_fault(self._random, "pause", channel)

    def _fill_mailbox(self):
        """Fill a mailbox, if possible on a channel with an outage, whose probes can then go to that mailbox."""
        channels = [f.channel for f in self._faults if f.kind == "outage" and f.channel in _BREAKER_CHANNEL_NAMES]
        target = self._make_target(self._random.choice(channels or _BREAKER_CHANNEL_NAMES))
        self._send_to([target] * 16)
        return build_fault(self._random, "full mailbox", target["channel"], addresses=frozenset({target["to"]}))

    def _remove_path(self):
        target = self._make_target(URL_CHANNEL)
        self._send_to([target] * 12, tenant=self._random.choice(TENANTS))
        return build_fault(self._random, "missing path", URL_CHANNEL, addresses=frozenset({target["to"]}))

    def _start_hang(self):
        slot_count = len(self._workers) * CHANNELS[URL_CHANNEL].concurrency
        targets = [self._make_target(URL_CHANNEL) for _ in range(self._random.choice((2, 2 * slot_count)))]
        self._send_to(targets * max(2, 2 * slot_count // len(targets)), tenant=self._random.choice(TENANTS))
        return build_fault(self._random, "hang", URL_CHANNEL, addresses=frozenset(target["to"] for target in targets))

    def _create_backlog(self):
        """Send more urgent deliveries for one tenant than the slow channel can start before the others' deadlines."""
        round_count = MAX_WAIT_ROUNDS + 3
        delivery_count = round_count * len(self._workers) * CHANNELS[SLOW_CHANNEL].concurrency
        self._send_to([self._make_target(SLOW_CHANNEL) for _ in range(delivery_count)], tenant="campaign", priority=5)
        return build_fault(self._random, "backlog", SLOW_CHANNEL, tenant="campaign")

    def _send_poison_message(self):
        channel = self._random.choice([name for name in SHARED_CHANNEL_NAMES if not CHANNELS[name].rate_limit])
        notification, *_ = self._send_to([self._make_target(channel) for _ in range(3)])
        return build_fault(self._random, "poison message", channel, key=notification["key"])

    def _send_failing_chains(self, *faults):
        """Send chains whose steps both fail. Each first step times out before it can recover."""
        deadline = self._application.get_future_time(3 * _MIN_DEADLINE_MS)
        chains = []
        for first, second in permutations(self._make_target(fault.channel) for fault in faults):
            targets = [first | {"timeout": f"{STEP_TIMEOUT_MS}ms"}, second]
            chains.append(self._application.build_notification(targets=targets, fallback=True, expires_at=deadline))
        self._application.send_notifications(chains)

    def _make_healthy_notifications(self, fault):
        """Return notifications with short deadlines, which share a channel or a notification with `fault`."""
        random, build_notification = self._random, self._application.build_notification
        fields = {"tenant": random.choice(self._tenants), "category": None}
        if fault.kind == "full mailbox":
            self._send_to([{"channel": fault.channel, "to": to} for to in fault.addresses] * 4)
        if not _is_channel_wide(fault):
            deadline = self._application.get_future_time(_MIN_DEADLINE_MS + 1000)
            return [build_notification(**self._make_target(fault.channel), **fields, expires_at=deadline)]
        channels = [fault.channel, *random.sample([name for name in SHARED_CHANNEL_NAMES if name != fault.channel], 2)]
        targets = [self._make_target(channel) for channel in channels[: random.randint(2, 3)]]
        deadline = self._application.get_future_time(len(targets) * _MIN_DEADLINE_MS + 1000)
        chain = build_notification(targets=targets, fallback=True, **fields)
        if random.random() < 0.7:
            chain["expires_at"] = deadline
        if random.random() < 0.2:
            chain["targets"] = [targets[0] | {"timeout": f"{STEP_TIMEOUT_MS}ms"}, *targets[1:]]
        # The healthy target of the second must wait neither for the failing target of the first, nor for its send_at.
        ordering = {"targets": targets[:2], "ordering_key": next(self._names), "sequence": 0, **fields}
        first, second = build_notification(**ordering), build_notification(**ordering, expires_at=deadline)
        if random.random() < 0.5:
            first["send_at"] = self._application.get_future_time(_ROUND_COUNT * ROUND_MS)
        return [chain, first, second]

    def _make_target(self, channel):
        name = next(self._names)
        url = f"https://{self._random.choice(('host', name))}.test/{name}"
        return {"channel": channel, "to": url if channel == URL_CHANNEL else f"{name}@example.test"}

    def _send_to(self, targets, **fields):
        notifications = [self._application.build_notification(**target, **fields) for target in targets]
        self._application.send_notifications(notifications)
        return notifications


def _is_channel_wide(fault):
    return fault.kind in ("outage", "pause")
