"""Verifies a proof and renders its events as history lines, using no data from outside the proof."""

from collections.abc import Iterable, Iterator

from pydantic import BaseModel

from sendbook.ledger.domain.content import SALT_BYTES
from sendbook.ledger.domain.events import AttemptStarted, DeliveryRestored, IntentRecorded
from sendbook.ledger.domain.outcome import clean_text
from sendbook.ledger.domain.times import to_datetime
from sendbook.ledger.proofs.keys import VerifierKey, from_base64
from sendbook.ledger.proofs.proof import Proof, ProvenEvent
from sendbook.projections.queries.history import HistoryLine
from sendbook.projections.queries.history_text import DeliveryTraits, describe_for_operator

_MAX_LINE_CHARS = 10_000


class CheckedProof(BaseModel, frozen=True, defer_build=True):
    """A verified proof. `key`, `to` and `message` are empty unless the proof includes content.

    `message` is in its stored form: a JSON object with any subject, HTML, data and attachments, then a line feed and
    the body.
    """

    id: str
    statement: str
    signed_by: str
    origin: str
    size: int
    events: list[HistoryLine]
    key: str | None
    to: list[str]
    message: str | None


def build_checked_proof(proof: Proof, key: VerifierKey) -> CheckedProof:
    """Return the contents of `proof`. Raise InvalidInput if it does not verify with `key`."""
    checkpoint = proof.check(key)
    message = from_base64(proof.message or "")
    return CheckedProof(
        id=proof.id,
        statement=proof.statement,
        signed_by=str(key),
        origin=checkpoint.origin,
        size=checkpoint.size,
        events=list(_iter_history_lines(proof.events)),
        key=proof.events[0].personal_data.get("key"),
        to=[personal_data["to"] for proven in proof.events if "to" in (personal_data := proven.personal_data)],
        message=message[SALT_BYTES:].decode() if message else None,
    )


def _iter_history_lines(events: Iterable[ProvenEvent]) -> Iterator[HistoryLine]:
    traits_by_stream: dict[str, DeliveryTraits] = {}
    for proven in events:
        event, traits = proven.event, traits_by_stream.get(proven.stream, DeliveryTraits())
        if isinstance(event, IntentRecorded):
            traits = DeliveryTraits(has_destination=bool(event.destination))
        elif isinstance(event, AttemptStarted):
            traits = traits._replace(has_attempts=True)
        elif isinstance(event, DeliveryRestored):
            traits = traits._replace(is_restored=event.until is None)
        traits_by_stream[proven.stream] = traits
        description = describe_for_operator(event, proven.personal_data, proven.version, traits)
        text, recorded_at = clean_text(description, _MAX_LINE_CHARS) or "", to_datetime(proven.at)
        yield HistoryLine(type=proven.type, at=recorded_at, text=text, id=proven.stream, position=proven.position)
