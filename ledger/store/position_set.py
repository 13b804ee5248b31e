"""A set of stream positions that is stored in a scratch database, so that it takes bounded memory."""

from collections.abc import Iterable, Iterator

from sendbook.ledger.store.backends.base import FIRST_POSITIONS, Database
from sendbook.ledger.store.snapshot import iter_query_pages

_INSERT = "INSERT INTO position_set SELECT first_position FROM input_rows WHERE true ON CONFLICT DO NOTHING"
_DELETE = "DELETE FROM position_set WHERE first_position IN (SELECT first_position FROM input_rows)"


class PositionSet:
    """Creates its table in `scratch`, which can hold only one such set."""

    def __init__(self, scratch: Database) -> None:
        self._scratch = scratch
        scratch.execute_ddl("CREATE TABLE position_set (first_position bigint PRIMARY KEY)")

    def add_positions(self, first_positions: Iterable[int]) -> None:
        self._scratch.execute_bulk(FIRST_POSITIONS, [(position,) for position in first_positions], _INSERT)

    def remove_positions(self, first_positions: Iterable[int]) -> None:
        self._scratch.execute_bulk(FIRST_POSITIONS, [(position,) for position in first_positions], _DELETE)

    def iter_pages(self) -> Iterator[list[int]]:
        """Yield the positions in ascending order."""
        for rows in iter_query_pages(self._scratch, "SELECT first_position FROM position_set ORDER BY first_position"):
            yield [first_position for (first_position,) in rows]
