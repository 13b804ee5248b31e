"""The inclusion proof of one notification's events in a signed checkpoint. Checking it requires no database."""

from collections.abc import Iterator
from typing import Annotated, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.content import PersonalData, compute_content_digest, unpack_personal_data
from sendbook.ledger.domain.errors import InvalidInput, format_validation_error
from sendbook.ledger.domain.identity import get_notification_id
from sendbook.ledger.proofs.keys import VerifierKey, from_base64
from sendbook.ledger.proofs.leaves import compute_leaf_hashes
from sendbook.ledger.proofs.merkle import verify_inclusion
from sendbook.ledger.proofs.notes import Checkpoint
from sendbook.ledger.store.mapper import EventMapper
from sendbook.ledger.store.rows import LogRow

MAX_PROOF_MIB = 256
STATEMENT: Final = (
    "This shows that these events are in the log that the checkpoint signs. It does not show that there are no others."
)
_NonNegativeInt64 = Annotated[int, Field(ge=0, lt=2**63)]
_HexId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
_MAPPER = EventMapper()


class _ProofModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True)


class ProvenEvent(_ProofModel):
    """A log row with its Merkle audit `path` and, optionally, its salted personal data as `content`, both in base64.

    `origin` is the position of the stream's first event, and `at` is the recording time in milliseconds.
    """

    position: _NonNegativeInt64
    origin: _NonNegativeInt64
    at: _NonNegativeInt64
    version: _NonNegativeInt64
    stream: _HexId
    type: str
    data: str
    path: list[str]
    content: str | None = None

    @property
    def log_row(self) -> LogRow:
        stream_id = bytes.fromhex(self.stream)
        return LogRow(self.position, self.origin, self.at, self.version, stream_id, self.type, self.data.encode())

    @property
    def event(self) -> ev.Event:
        return _MAPPER.to_domain_event(self.log_row).event

    @property
    def personal_data(self) -> PersonalData:
        return unpack_personal_data(_decode_base64(self.content)) if self.content else {}


class Proof(_ProofModel):
    """The proof for the delivery or notification `id`. `message` is base64. The file format is `model_dump_json()`."""

    format: Literal["sendbook-proof-1"] = "sendbook-proof-1"
    statement: str = STATEMENT
    id: _HexId
    checkpoint: str
    events: Annotated[list[ProvenEvent], Field(min_length=1)]
    message: str | None = None

    @classmethod
    def parse(cls, text: str) -> Proof:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise InvalidInput(f"the proof is damaged: {format_validation_error(error)}") from None

    def check(self, key: VerifierKey) -> Checkpoint:
        """Return the checkpoint. Raise InvalidInput unless the signature of `key` authenticates every field."""
        checkpoint = Checkpoint.parse_verified(self.checkpoint, key)
        if error := next(self.iter_errors(checkpoint), None):
            raise InvalidInput(f"the proof doesn't hold: {error}.")
        return checkpoint

    def iter_errors(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Yield the reasons why the proof is invalid. Use only the first, because later checks assume earlier ones."""
        if self.statement != STATEMENT:
            yield "its statement was changed"
        versions: dict[str, int] = {}
        last_position = 0
        leaves = compute_leaf_hashes(proven.log_row for proven in self.events)
        for proven, leaf in zip(self.events, leaves, strict=True):
            position, path = proven.position, [_decode_base64(hash) for hash in proven.path]
            if not verify_inclusion(position - 1, checkpoint.size, leaf, path, checkpoint.root):
                yield f"event {position} is not in the log that the checkpoint signs"
            event = proven.event
            if not self._is_related_event(proven.stream, event):
                yield f"event {position} is not about {self.id}"
            # A proof has only the latest repeats of a key, so their versions may have gaps.
            skips_version = proven.version != versions.get(proven.stream, 0) + 1
            if (skips_version and not isinstance(event, ev.RepeatedKeyEvent)) or position <= last_position:
                yield f"an event before {position} was left out or moved"
            versions[proven.stream], last_position = proven.version, position
            if proven.content is not None and compute_content_digest(_decode_base64(proven.content)) != event.digest:
                yield f"the content of event {position} doesn't match its digest"
        first_event = self.events[0].event
        if not isinstance(first_event, ev.IntentRecorded):
            yield "it doesn't begin with the notification's intent"
        elif (
            self.message is not None
            and compute_content_digest(_decode_base64(self.message)) != first_event.message_digest
        ):
            yield "the message doesn't match its digest"

    def _is_related_event(self, stream_id: str, event: ev.Event) -> bool:
        if isinstance(event, ev.RepeatedKeyEvent):
            return event.notification == get_notification_id(bytes.fromhex(self.id)).hex()
        return self.id in (stream_id, get_notification_id(bytes.fromhex(stream_id)).hex())


def _decode_base64(base64: str) -> bytes:
    """Return the decoded bytes, or b"" for invalid base64, which then fails every check."""
    return from_base64(base64) or b""
