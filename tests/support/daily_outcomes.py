"""A projection for tests: the number of acknowledged and dead-lettered deliveries, by day and channel."""

from dataclasses import dataclass

from sendbook import Projection, Recorded
from sendbook.events import Acknowledged, DeadLettered


@dataclass
class Outcomes:
    accepted: int = 0
    failed: int = 0


class DailyOutcomes(Projection[Outcomes]):
    name = "daily_outcomes"
    row = Outcomes
    follows = (Acknowledged, DeadLettered)

    def key(self, recorded: Recorded) -> str:
        return f"{recorded.at.date()} {recorded.intent.channel}"

    def apply(self, row: Outcomes, recorded: Recorded) -> None:
        if isinstance(recorded.event, Acknowledged):
            row.accepted += 1
        else:
            row.failed += 1
