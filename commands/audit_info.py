"""The actor and the reason that a manual command records."""

from typing import Annotated

from pydantic import StringConstraints

from sendbook.ledger.domain.content import PersonalData
from sendbook.ledger.domain.notification import InputModel, Label


class AuditInfo(InputModel):
    """`actor` is stored in the event permanently. `reason` is stored as content, and can be erased."""

    actor: Label
    reason: Annotated[str, StringConstraints(max_length=2000)] | None = None

    @property
    def personal_data(self) -> PersonalData:
        return {"reason": self.reason} if self.reason else {}
