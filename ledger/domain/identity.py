"""IDs and keyed digests. They are deterministic, and cannot be computed without the ledger's secret."""

import hashlib
import hmac
import re

from sendbook.ledger.domain.addresses import normalize_address

ID_BYTES = 16
_DESTINATION_DIGEST_CHARS = 16
_URL_ORIGIN = re.compile(r"https?://[^/?#]+")
_HANDOFF_KEY = re.compile(r"([0-9a-fA-F]{32})(?:-([1-9][0-9]{0,5}))?")


class IdFactory:
    def __init__(self, secret: bytes) -> None:
        self._hmac = hmac.new(secret, digestmod="sha256")
        self._blake2b = hashlib.blake2b(key=secret, digest_size=ID_BYTES)

    def compute_notification_id(self, tenant: str | None, key: str) -> bytes:
        mac = self._hmac.copy()
        mac.update(f"{tenant or ''}\0{key}".encode(errors="backslashreplace"))
        return get_notification_id(mac.digest())

    def compute_digest(self, *parts: str) -> bytes:
        """Return the keyed digest of `parts`. The first part is a label, for domain separation."""
        hasher = self._blake2b.copy()
        hasher.update("\0".join(parts).encode(errors="backslashreplace"))
        return hasher.digest()

    # The digest labels below are stored data: changing one would change existing IDs and indexes.

    def compute_repeats_stream_id(self, delivery_id: bytes) -> bytes:
        """Return the ID of the stream that records the reuses of a notification's idempotency key."""
        return self.compute_digest("repeats", get_notification_id(delivery_id).hex())

    def compute_ordering_group(self, tenant: str | None, ordering_key: str, channel: str, endpoint: str) -> bytes:
        return self.compute_digest("line", tenant or "", ordering_key, channel, endpoint)

    def compute_recipient_id(self, address: str) -> bytes:
        return self.compute_digest("recipient", normalize_address(address))

    def compute_destination_digest(self, tenant: str | None, destination: str | None) -> str:
        """Return the name under which `tenant`'s `destination` is logged, or "" if there is no destination.

        The digests of a tenant's URLs on one host have a common prefix, which `get_host_digest` returns.
        """
        if not destination:
            return ""
        scope = (tenant,) if tenant else ()
        digest = self.compute_digest("destination", destination, *scope).hex()[:_DESTINATION_DIGEST_CHARS]
        if origin := _URL_ORIGIN.match(destination):
            return self.compute_digest("host", origin[0], *scope)[:4].hex() + digest
        return digest

    def compute_fingerprint_digest(self, fingerprint: str) -> bytes:
        """Return what the log keeps of an erased `fingerprint`. It is too short to identify the content."""
        return self.compute_digest("fingerprint", fingerprint)[:4]

    def compute_blind_index(self, field: str, value: str) -> int:
        """Return the even number that a view stores instead of `value`, to search personal data by equality."""
        digest = self.compute_digest("term", field, normalize_address(value) if field == "to" else value)
        return int.from_bytes(digest[:8]) >> 2 << 1

    def compute_provider_id_index(self, provider_id: str) -> int:
        """Return an odd blind index. Provider IDs remain in the log, so erasure removes only even ones from views."""
        return self.compute_blind_index("provider_id", provider_id) + 1


def get_host_digest(destination_digest: str) -> str:
    """Return the prefix that identifies the host. A destination that is not a URL is its own host."""
    return destination_digest[:-_DESTINATION_DIGEST_CHARS] or destination_digest


def get_notification_id(id: bytes) -> bytes:
    """Return `id` with its last two bytes zeroed. In a delivery's ID they are the target's number, from 1."""
    return id[: ID_BYTES - 2] + b"\0\0"


def get_delivery_id(notification_id: bytes, index: int) -> bytes:
    return notification_id[: ID_BYTES - 2] + (index + 1).to_bytes(2)


def parse_id(text: str) -> tuple[bytes, int | None] | None:
    """Return the ID in `text` and the generation of its handoff key suffix, if any. Return None if it is malformed."""
    match = _HANDOFF_KEY.fullmatch(text)
    return (bytes.fromhex(match[1]), int(match[2]) if match[2] else None) if match else None
