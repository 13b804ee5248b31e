"""Types that the query parameters and request bodies of several routes share."""

from typing import Annotated

from pydantic import Field

from sendbook.ledger.domain.notification import InputModel

# A string that the ledger parses. For a timedelta, the schema would declare the ISO 8601 format.
Duration = Annotated[str, Field(description="A number and a unit: ms, s, m, h or d.", examples=["15m"])]


class RequestModel(InputModel, defer_build=False):
    """Built eagerly, because FastAPI triggers a spurious pydantic warning for a model with `defer_build`."""


class ReasonBody(RequestModel):
    reason: Annotated[str, Field(max_length=2000)] | None = None
