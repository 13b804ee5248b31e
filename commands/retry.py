"""Authorizes new attempts for deliveries that have ended."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sendbook.commands.audit_info import AuditInfo
from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.moved_ledger import require_active_ledger
from sendbook.commands.suppress import find_suppression_source
from sendbook.commands.unit_of_work import UnitOfWork, run_command
from sendbook.ledger.domain import interventions
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.errors import CommandKeyConflict, IllegalTransition
from sendbook.ledger.domain.interventions import RetryRequest
from sendbook.ledger.domain.notification import Address, InputModel, Key, Notification
from sendbook.ledger.domain.recipient import Recipient
from sendbook.ledger.domain.times import Instant, to_ms
from sendbook.ledger.store.store import Store


class RetryOptions(InputModel):
    to: Address | None = None
    expires_at: Instant | None = None
    new_copy: bool = False
    command_key: Key | None = None


class Retried(NamedTuple):
    """`new_copy` is True if the retry has a new handoff key, so that no provider will deduplicate it."""

    id: str
    result: Literal["retrying", "already-retried"]
    handoff_key: str
    new_copy: bool


@dataclass
class RetryCommand:
    store: Store
    policies: ChannelPolicies
    options: RetryOptions
    audit_info: AuditInfo

    def retry_deliveries(
        self,
        due_times_ms: Mapping[bytes, int],
        predicate: Callable[[Delivery], bool] = lambda delivery: True,
        pace: tuple[int, int] | None = None,
    ) -> list[Retried | IllegalTransition]:
        """Retry the deliveries that satisfy `predicate`, and return a result or an error for each of those.

        `due_times_ms` maps each delivery ID to its own due time, which lets a bulk retry limit its rate. `pace`
        is recorded in each event, so that the rate also holds after a pause.
        """

        def decide_events(unit_of_work: UnitOfWork) -> list[Retried | IllegalTransition]:
            require_active_ledger(unit_of_work)
            deliveries = list(filter(predicate, unit_of_work.load_aggregates(Delivery, due_times_ms).values()))
            addresses = {id: data.get("to") for id, data in self.store.content.load_personal_data(deliveries).items()}
            # Prefetch the recipients and the fallback siblings, in one query each.
            recipient_ids = [self.store.id_factory.compute_recipient_id(to) for to in addresses.values() if to]
            unit_of_work.load_aggregates(Recipient, recipient_ids)
            sibling_ids = [*delivery.sibling_ids for delivery in deliveries if delivery.intent.fallback]
            unit_of_work.load_aggregates(Delivery, sibling_ids)
            results: list[Retried | IllegalTransition] = []
            for delivery in deliveries:
                to, due_at_ms = addresses[delivery.id], due_times_ms[delivery.id]
                try:
                    results.append(self._retry_delivery(unit_of_work, delivery, to, due_at_ms, pace))
                except IllegalTransition as error:
                    results.append(error)
            return results

        return run_command(self.store, decide_events)

    def _retry_delivery(
        self, unit_of_work: UnitOfWork, delivery: Delivery, to: str | None, due_at_ms: int, pace: tuple[int, int] | None
    ) -> Retried:
        id_factory, options, intent = self.store.id_factory, self.options, delivery.intent
        personal_data, new_destination = self.audit_info.personal_data, None
        if options.to and (corrected_address := self._validate_address(delivery, options.to)) != to:
            to = personal_data["to"] = corrected_address
            destination = self.policies[intent.channel].get_destination(to)
            new_destination = id_factory.compute_destination_digest(intent.tenant, destination)
        request = RetryRequest(
            actor=self.audit_info.actor,
            due_at=max(unit_of_work.now_ms, due_at_ms),
            expires_at=to_ms(options.expires_at) if options.expires_at else None,
            new_copy=options.new_copy,
            destination=new_destination,
            command=id_factory.compute_digest("command", options.command_key) if options.command_key else None,
            arguments=self._compute_arguments_digest(),
            pace=pace,
        )
        if options.command_key and interventions.is_conflicting_request(delivery, request):
            raise CommandKeyConflict(delivery.id.hex(), options.command_key)
        # Without a command key, a request for another address or expiry is not a repeat, and must not report success.
        has_changes = new_destination is not None or request.expires_at not in (None, delivery.expires_at)
        if interventions.is_repeated_request(delivery, request) and (request.command or not has_changes):
            return Retried(delivery.id.hex(), "already-retried", delivery.handoff_key, False)
        # The allow-list is not checked here. It applies when the attempt starts.
        suppression_source = None
        if to:
            recipient = unit_of_work.load_aggregate(Recipient, id_factory.compute_recipient_id(to))
            suppression_source = find_suppression_source(delivery, recipient, self.policies.get(intent.channel))
        previous_generation = delivery.generation
        chain = unit_of_work.load_aggregates(Delivery, delivery.sibling_ids if intent.fallback else ())
        event = interventions.authorize_retry(delivery, request, suppression_source, list(chain.values()))
        unit_of_work.append_with_personal_data(delivery, event, personal_data)
        return Retried(delivery.id.hex(), "retrying", delivery.handoff_key, delivery.generation != previous_generation)

    def _compute_arguments_digest(self) -> bytes | None:
        """Omit the value of `expires_at`: callers derive it from the current time, so it differs in a repeat."""
        options = self.options
        if not options.command_key:
            return None
        arguments = (options.to or "", str(options.new_copy), str(options.expires_at is not None))
        return self.store.id_factory.compute_digest("command-arguments", options.command_key, *arguments)

    def _validate_address(self, delivery: Delivery, to: str) -> str:
        """Validate `to` like the address of a new notification, and return it as the channel normalizes it."""
        intent = delivery.intent
        message = self.store.content.load_message(delivery)
        if message is None:
            raise delivery.build_transition_error("its content was erased")
        content = {name: getattr(message, name) for name in ("subject", "body", "html", "data", "attachments")}
        labels = {name: getattr(intent, name) for name in ("tenant", "kind", "category", "priority")}
        target = {"channel": intent.channel, "to": to}
        # With `targets`, a channel accepts content that it cannot send, such as an attachment for another target.
        addressing = {"targets": [target]} if intent.targets > 1 else target
        notification = Notification.parse({"key": "retry", **addressing, **content, **labels})
        return self.policies[intent.channel].validate_target(to, notification) or to
