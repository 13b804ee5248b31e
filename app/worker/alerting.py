"""The maintenance task that raises and clears alerts, and sends a notification for each change."""

import logging
from collections.abc import Mapping, Sequence

from sendbook.channels.base import Channel
from sendbook.commands.alerts import AlertEvent, record_alerts
from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.send import Intent, prepare_intent, route_notification
from sendbook.config import AlertSettings
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.events import AlertCleared, AlertRaised
from sendbook.ledger.domain.notification import MAX_PRIORITY, Notification
from sendbook.ledger.domain.times import to_ms
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.queries.alerts import AlertThresholds
lazy from sendbook.channels.webhook import Webhook

logger = logging.getLogger("sendbook.worker")


class Alerting:
    def __init__(
        self,
        store: Store,
        channels: Mapping[str, Channel],
        policies: ChannelPolicies,
        view_runner: ViewRunner,
        settings: AlertSettings,
    ) -> None:
        self.thresholds = AlertThresholds(to_ms(settings.window), settings.min_attempts, to_ms(settings.max_lag))
        self._store = store
        self._channels = channels
        self._policies = policies
        self._view_runner = view_runner
        self._settings = settings
        self._target_position: int | None = None

    def run_once(self) -> bool:
        """Record the alerts that changed, once the views are current. Return whether there was any work.

        A call applies at most two event batches to the views, so that a backlog does not starve other tasks.
        """
        position = self._target_position = self._target_position or self._store.recorder.get_head_position()
        if self._view_runner.apply_next_batch(position) and self._view_runner.apply_next_batch(position):
            return True
        self._target_position = None
        events = record_alerts(self._store, self.thresholds, self._prepare_intents_if_valid)
        for event in events:
            logger.warning("%s", _describe_alert(event))
        if events and (settings_error := self.find_settings_error()):
            logger.warning("%s", settings_error)
        return bool(events)

    def find_settings_error(self) -> str | None:
        """Return the reason why the [alerts] settings cannot send a notification, or None if they can."""
        try:
            self._prepare_intents(AlertCleared(alert="trial", channel="trial"), "trial")
        except InvalidInput as error:
            return f"Alerts are recorded, but the [alerts] settings can't send them: {error}"
        return None

    def _prepare_intents_if_valid(self, event: AlertEvent, key: str) -> Sequence[Intent]:
        return [] if self.find_settings_error() else self._prepare_intents(event, key)

    def _prepare_intents(self, event: AlertEvent, key: str) -> Sequence[Intent]:
        """Return the intent that notifies of `event`, or no intent if alerts have no channel."""
        if self._settings.channel is None:
            return []
        text, state = _describe_alert(event), event.type.removeprefix("alert-")
        content: dict[str, object]
        if isinstance(self._channels.get(self._settings.channel), Webhook):
            content = {"data": {"text": text, "alert": event.alert, "channel": event.channel, "state": state}}
        else:
            content = {"subject": f"Sendbook alert {state}: {event.alert} on {event.channel}", "body": text}
        target = {"channel": self._settings.channel, "to": self._settings.to}
        # After a pause or an outage, "raised" must not arrive after its "cleared".
        ordering = {"ordering_key": f"sendbook-alert:{event.alert}:{event.channel}", "priority": MAX_PRIORITY}
        notification = Notification.parse({"key": key, "kind": "sendbook-alert", **target, **content, **ordering})
        return [prepare_intent(notification, route_notification(notification, self._policies), self._store.id_factory)]


def _describe_alert(event: AlertEvent) -> str:
    return event.text if isinstance(event, AlertRaised) else f"{event.channel}: the {event.alert} alert has cleared."
