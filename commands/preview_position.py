"""The log position that binds an erasure to its preview."""

from collections.abc import Container
from typing import Annotated, NamedTuple

from pydantic import Field

from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.notification import InputModel
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store


class PreviewBound(NamedTuple):
    """What a preview counted: the log up to `position`, and the inbox rows that were since moved to `drained`."""

    position: int = MAX_POSITION
    drained: Container[int] = ()

    def contains_position(self, position: int) -> bool:
        return position <= self.position or position in self.drained


class _PositionArgument(InputModel):
    position: Annotated[int, Field(ge=0)]


def parse_preview_bound(store: Store, position: int | None) -> PreviewBound:
    """Return the bound for `position`. None means the whole log."""
    if position is None:
        return PreviewBound()
    position = _PositionArgument.parse({"position": position}).position
    if position > store.recorder.get_head_position():
        raise InvalidInput(f"position: {position} is past the end of the log. Pass the one that a preview returned.")
    return PreviewBound(position)
