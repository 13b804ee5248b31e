"""Reads the erasable content that is stored beside the log, by the position of its event."""

from collections.abc import Collection, Iterable, Mapping

from sendbook.ledger.domain.content import PersonalData, fill_message, unpack_personal_data
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.identity import get_delivery_id
from sendbook.ledger.domain.message import Message
from sendbook.ledger.store.backends.base import FIRST_POSITIONS, POSITIONS, PREPARED_MARKER, Row
from sendbook.ledger.store.recorder import LOG_COLUMNS, LogRecorder
from sendbook.ledger.store.rows import ContentRow, LogRow, to_named_rows

_FROM_CONTENT = "FROM sendbook_content c WHERE position IN (SELECT position FROM input_rows)"
_SELECT_ROWS = f"SELECT c.position, c.personal_data, c.message {_FROM_CONTENT}"
_SELECT_PERSONAL_DATA = f"SELECT c.position, c.personal_data {_FROM_CONTENT} AND c.personal_data IS NOT NULL"
_OF_FIRST_EVENT = """CASE WHEN l.position = l.first_position
    THEN (SELECT {} FROM sendbook_content c WHERE c.position = l.position) END"""
_SELECT_STREAMS_WITH_CONTENT = f"""SELECT {LOG_COLUMNS}, {_OF_FIRST_EVENT.format("personal_data")},
    {_OF_FIRST_EVENT.format("CASE WHEN length(message) <= $1 THEN message END")}
    FROM sendbook_log l WHERE first_position IN (SELECT first_position FROM input_rows){PREPARED_MARKER}"""


class ContentStore:
    def __init__(self, recorder: LogRecorder) -> None:
        self._recorder = recorder
        self._database = recorder.database

    def select_rows(self, positions: Iterable[int]) -> dict[int, ContentRow]:
        return {row.position: row for row in to_named_rows(ContentRow, self._select_bulk(_SELECT_ROWS, positions))}

    def select_personal_data_blobs(self, positions: Iterable[int]) -> dict[int, bytes]:
        """Return the salted personal data of each event that still has some."""
        return dict(self._select_bulk(_SELECT_PERSONAL_DATA, positions))

    def select_message_blob(self, position: int) -> bytes | None:
        """Return the salted message of the intent at `position`, or None after erasure."""
        return self.select_rows([position]).get(position, ContentRow(position)).message

    def _select_bulk(self, sql: str, positions: Iterable[int]) -> list[Row]:
        return self._database.fetch_bulk(POSITIONS, [(position,) for position in positions], sql + PREPARED_MARKER)

    def select_streams_with_content(
        self, first_positions: Iterable[int], max_message_bytes: int
    ) -> tuple[list[LogRow], dict[int, ContentRow]]:
        """Return the streams' events and their first events' content in one read. Larger messages are None."""
        keys = [(first_position,) for first_position in first_positions]
        rows = sorted(self._database.fetch_bulk(FIRST_POSITIONS, keys, _SELECT_STREAMS_WITH_CONTENT, max_message_bytes))
        log_rows = to_named_rows(LogRow, [row[:-2] for row in rows])
        content = {
            position: tuple.__new__(ContentRow, (position, personal_data, message))
            for position, first_position, _, _, _, _, _, personal_data, message in rows
            if position == first_position
        }
        return log_rows, content

    def load_personal_data_at(self, positions: Iterable[int]) -> dict[int, PersonalData]:
        blobs = self.select_personal_data_blobs(positions)
        return {position: unpack_personal_data(blob) for position, blob in blobs.items()}

    def load_personal_data(self, deliveries: Collection[Delivery]) -> dict[bytes, PersonalData]:
        """Return each delivery's key, ref and current address by its ID. The dict of an erased delivery is empty."""
        positions = {position for d in deliveries for position in (d.first_position, d.address_position)}
        by_position = self.load_personal_data_at(positions)
        return {delivery.id: merge_personal_data(delivery, by_position) for delivery in deliveries}

    def load_message(self, delivery: Delivery) -> Message | None:
        """Return the delivery's message without its key and address, or None after erasure."""
        # The deliveries of one notification share the message of the first.
        [row] = self._recorder.select_streams([get_delivery_id(delivery.id, 0)], last=1)
        blob = self.select_message_blob(row.first_position)
        if delivery.erased or blob is None:
            return None
        message = Message(delivery.id.hex(), delivery.handoff_key, len(delivery.attempts), delivery.intent.channel, "")
        return fill_message(message, blob)


def merge_personal_data(delivery: Delivery, by_position: Mapping[int, PersonalData]) -> PersonalData:
    """Return the personal data of the delivery's intent, with the corrected address if it has one."""
    personal_data = by_position.get(delivery.first_position, {})
    if delivery.address_position != delivery.first_position:
        correction = by_position.get(delivery.address_position, {})
        if "to" in correction:
            return {**personal_data, "to": correction["to"]}
    return personal_data
