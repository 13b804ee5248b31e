"""Cursor pagination for the list routes."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Annotated

from pydantic import BaseModel, Field

from sendbook.ledger.store.recorder import MAX_POSITION

Cursor = Annotated[int, Field(ge=0, lt=MAX_POSITION, description="The `cursor` of the previous page.")]
PageSize = Annotated[int, Field(ge=1, le=1000)]


class Page[T](BaseModel):
    """Pass `cursor` as the next request's `after`. It is null on the last page."""

    items: list[T]
    cursor: int | None


def build_page[T](rows: Iterable[T], limit: int, get_cursor: Callable[[T], int]) -> Page[T]:
    """Return the first `limit` rows. One more is read, to detect whether there is a next page."""
    items = list(islice(rows, limit + 1))
    return Page(items=items[:limit], cursor=get_cursor(items[limit - 1]) if len(items) > limit else None)
