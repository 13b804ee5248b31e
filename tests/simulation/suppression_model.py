"""A model of the suppression list, built from the evidence and the commands that the ledger was given.

A call takes effect at an unknown point between its start and its end, and one that raised may have had no effect. The
model therefore distinguishes the suppressions that may be in force at a position from those that must be.
"""

from collections import defaultdict
from dataclasses import replace
from math import inf
from typing import NamedTuple

from tests.simulation.history import ObservedCall
from tests.simulation.settings import CHANNELS

ALL_TENANTS = object()
OPERATOR_SOURCES = ("manual", "imported")


class Scope(NamedTuple):
    """The messages that a suppression covers. Each field but `tenant` covers all values if it is None."""

    tenant: object
    category: str | None = None
    medium: str | None = None
    channel: str | None = None
    group: str | None = None

    @classmethod
    def parse_event_data(cls, data):
        tenant = ALL_TENANTS if data.get("all_tenants") else data.get("tenant")
        return cls(tenant, *map(data.get, ("category", "medium", "channel", "suppression_group")))

    def covers_intent(self, intent):
        covers_tenant = self.tenant in (ALL_TENANTS, intent.get("tenant"))
        covers_category = self.category in (None, intent.get("category"))
        return covers_tenant and covers_category and self.covers_channel(intent["channel"])

    def covers_channel(self, name):
        channel = CHANNELS[name]
        is_in_group = self.group is not None and self.group == channel.suppression_group
        return self.medium in (None, channel.medium) and (self.channel in (None, name) or is_in_group)


class Evidence(NamedTuple):
    """A reason to suppress. The ledger may ignore it as stale if there was a lift at or after `occurred_at_ms`."""

    source: str
    scope: Scope
    call: ObservedCall
    occurred_at_ms: float = inf


class Unsuppress(NamedTuple):
    call: ObservedCall

    def selects_evidence(self, evidence):
        """With no tenant, it selects what `suppress` adds with no tenant, and the evidence on messages with none."""
        arguments, scope = self.call.arguments, evidence.scope
        tenants = (arguments["tenant"],) if arguments["tenant"] else (None, ALL_TENANTS)
        filters = {"source": evidence.source, "medium": scope.medium, "channel": scope.channel}
        is_match = all(arguments.get(name) in (None, value) for name, value in filters.items())
        return is_match and scope.tenant in tenants and scope.category == arguments["category"]


class OptIn(NamedTuple):
    call: ObservedCall
    tenant: str | None
    channel: str

    def selects_evidence(self, evidence):
        is_tenant_match = self.tenant in (None, evidence.scope.tenant)
        return evidence.source == "opted-out" and is_tenant_match and evidence.scope.covers_channel(self.channel)


class SuppressionModel:
    def __init__(self, trace):
        self._trace, calls = trace, trace.history.calls
        self.evidence_by_address, self._lifts_by_address = defaultdict(list), defaultdict(list)
        for call in calls["suppress"]:
            arguments = call.arguments
            scope = Scope(arguments["tenant"] or ALL_TENANTS, *map(arguments.get, ("category", "medium", "channel")))
            self.evidence_by_address[arguments["to"]].append(Evidence(arguments["source"], scope, call))
        for call in calls["unsuppress"]:
            self._lifts_by_address[call.arguments["to"]].append(Unsuppress(call))
        for call in calls["report"]:
            for message, outcome in call.arguments["evidence"]:
                source = "hard-bounce" if outcome.kind == "invalid-address" else "opted-out"
                scope = _get_message_scope(source, message, outcome.all_categories)
                self.evidence_by_address[message.to].append(Evidence(source, scope, call, message.started_at_ms))
        for call in calls["receipts"]:
            for index, (fields, message) in enumerate(call.arguments["receipts"]):
                if message:
                    self._add_message_receipt(call, fields, message, call.result and call.result[index].result)
                else:
                    self._add_keyword_receipt(call, fields)

    def list_certain_lifts(self, to, intent, position):
        """Return the lifts that had removed all the evidence that covers `intent`, or [] if any may remain."""
        lifts = []
        for evidence in self.list_given_evidence(to, position):
            if evidence.scope.covers_intent(intent):
                later = [lift for lift in self._list_lifts(to, evidence) if _has_lifted(lift, evidence, position)]
                if not later:
                    return []
                lifts.append(later[0])
        return lifts

    def list_certain_evidence(self, to, position):
        """Return the evidence for `to` that must be in force at `position`."""
        return [
            evidence
            for evidence in self.evidence_by_address.get(to, ())
            if evidence.call.is_confirmed
            and evidence.call.head_after < position
            and not any(_may_have_lifted(lift, evidence, position) for lift in self._list_lifts(to, evidence))
        ]

    def list_given_evidence(self, to, position):
        """Return the evidence for `to` that the ledger may have had by `position`, including any that was lifted."""
        return [evidence for evidence in self.evidence_by_address.get(to, ()) if evidence.call.head_before < position]

    def _list_lifts(self, to, evidence):
        return [lift for lift in self._lifts_by_address.get(to, ()) if lift.selects_evidence(evidence)]

    def _add_message_receipt(self, call, fields, message, result):
        is_hard_bounce = fields.get("cause") == "invalid-address"
        sources = {"complained": "complaint", "opted-out": "opted-out"}
        if not (source := "hard-bounce" if is_hard_bounce else sources.get(fields["kind"])):
            return
        delivery = self._trace.deliveries[message.id]
        # These receipts name no address, so the ledger needs its own copy of the one that the message went to.
        lacks_address = len({cycle.generation for cycle in delivery.cycles}) > 2 or delivery.list_events(
            "content-erased"
        )
        if result in (None, "unmatched"):
            # It is stored, and takes effect whenever its provider ID becomes known.
            call = replace(call, is_confirmed=False, end_tick=inf)
        elif result == "duplicate" or lacks_address:
            call = replace(call, is_confirmed=False)
        self.evidence_by_address[message.to].append(Evidence(source, _get_message_scope(source, message), call))

    def _add_keyword_receipt(self, call, fields):
        to, tenant, channel = fields["to"], fields["tenant"], fields["channel"]
        if fields["kind"] == "opted-out":
            scope = Scope(tenant or ALL_TENANTS, channel=channel, group=CHANNELS[channel].suppression_group)
            self.evidence_by_address[to].append(Evidence("opted-out", scope, call))
        else:
            self._lifts_by_address[to].append(OptIn(call, tenant, channel))


def _get_message_scope(source, message, all_categories=False):
    scope = Scope(message.tenant, None if all_categories or source == "hard-bounce" else message.category)
    channel = CHANNELS[message.channel]
    if source == "opted-out":
        return scope._replace(channel=message.channel, group=channel.suppression_group)
    return scope._replace(medium=channel.medium) if channel.medium else scope._replace(channel=message.channel)


def _has_lifted(lift, evidence, position):
    return lift.call.is_confirmed and evidence.call.end_tick < lift.call.start_tick and lift.call.head_after < position


def _may_have_lifted(lift, evidence, position):
    is_later = lift.call.end_tick > evidence.call.start_tick or lift.call.ended_at_ms >= evidence.occurred_at_ms
    return is_later and lift.call.head_before < position
