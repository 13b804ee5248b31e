"""Webhooks that follow the Standard Webhooks specification."""

import re
import time
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Self, override

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator
from pydantic_core import to_json

from sendbook.channels.base import build_bad_address_outcome, set_default_party
from sendbook.channels.guard import GuardedChannel, format_url
from sendbook.channels.http import BaseUrl, Url, parse_url
from sendbook.channels.settings import PositiveDuration
from sendbook.channels.signing import Signer, SigningSecret
from sendbook.channels.unsent_fields import find_unsent_fields
from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.domain.message import Message, is_traceparent
from sendbook.ledger.domain.notification import Notification
from sendbook.ledger.domain.outcome import ACCEPTED_OUTCOMES, Outcome, OutcomeKind
from sendbook.ledger.domain.retry import Promises
from sendbook.ledger.domain.times import to_ms

_OUTCOME_KINDS_BY_STATUS: frozendict[int | str, OutcomeKind] = frozendict(
    {
        "2xx": OutcomeKind.ACCEPTED,
        "208": OutcomeKind.DUPLICATE,
        "4xx": OutcomeKind.CONTENT_REJECTED,
        "429": OutcomeKind.RATE_LIMITED,
        **dict.fromkeys(("3xx", "401", "403", "404", "405"), OutcomeKind.CHANNEL_FAULT),
        **dict.fromkeys(("5xx", "408", "409", "425"), OutcomeKind.TRANSIENT),
        **dict.fromkeys(("502", "504"), OutcomeKind.UNCERTAIN),
    }
)
_RESERVED_HEADERS = {"webhook-id", "webhook-timestamp", "webhook-signature", "content-length", "transfer-encoding"}
# These describe the request, and hold no credential.
_DESCRIPTIVE_HEADERS = {"accept", "content-type", "user-agent"}
_ENCODED_SEPARATOR = re.compile(r"%2f|%5c|\.\.", re.IGNORECASE)


def _check_url(url: SecretStr) -> SecretStr:
    parse_url(url.get_secret_value())
    return url


def _check_headers[V: (str, SecretStr)](headers: dict[str, V]) -> dict[str, V]:
    for name, value in headers.items():
        if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name):
            raise ValueError(f"{quote_value(name)} is not a header name")
        if name.lower() in _RESERVED_HEADERS:
            raise ValueError(f"{quote_value(name)} is set by Sendbook")
        if not re.fullmatch(r"[\t -~]*", value if isinstance(value, str) else value.get_secret_value()):
            raise ValueError(f"the value of {quote_value(name)} must be one line of ASCII")
    return headers


def _is_under_prefix(url: Url, prefix: str) -> bool:
    """Return True if `url` is `prefix`, or continues it with a path segment or a query."""
    address = format_url(url).partition("?")[0]
    # The parser has resolved dot segments, but some servers resolve those that it leaves, such as "..%2f" and "..;".
    return f"{address}/".startswith(f"{prefix}/") and not _ENCODED_SEPARATOR.search(address, len(prefix))


def _check_status(status: int | str) -> str:
    if not re.fullmatch(r"[2-5]([0-9]{2}|xx)", str(status)):
        raise ValueError('must be a status such as "404", or a class such as "4xx"')
    return str(status)


class _RequestTemplate(NamedTuple):
    url: Url | None
    headers: dict[str, str]
    signer: Signer | None
    kinds_by_status: list[OutcomeKind]


class Webhook(GuardedChannel):
    """Posts `body` unchanged, or else `data` as JSON. Without `url`, each notification's `to` is the URL."""

    url: Annotated[SecretStr, AfterValidator(_check_url)] | None = None
    secret: tuple[SigningSecret, ...] = ()
    headers: Annotated[dict[str, SecretStr], AfterValidator(_check_headers)] = Field(default_factory=dict)
    public_headers: Annotated[dict[str, str], AfterValidator(_check_headers)] = Field(default_factory=dict)
    """Headers that hold no credential, so that any URL may receive them."""
    allow_urls: tuple[BaseUrl, ...] | None = None
    """The prefixes of the URLs that `to` may name. They belong to the party that `headers` is meant for."""
    statuses: dict[Annotated[int | str, AfterValidator(_check_status)], OutcomeKind] = Field(default_factory=dict)
    deduplicates_for: PositiveDuration | None = None

    @field_validator("secret", mode="before")
    @classmethod
    def _normalize_secrets(cls, secret: Any) -> Any:
        return () if secret is None else (secret,) if isinstance(secret, str | SecretStr) else secret

    @model_validator(mode="after")
    def _validate_header_recipients(self) -> Self:
        if self.url is not None and self.allow_urls is not None:
            raise ValueError("allow_urls: has no effect, because every message goes to url. Remove one of them")
        names = [name for name in self.headers if name.lower() not in _DESCRIPTIVE_HEADERS]
        if names and self.url is None and self.allow_urls is None:
            raise ValueError(
                f"headers: {quote_value(names[0])} would go to any URL that a notification names. Set url or "
                "allow_urls to its receiver, or move it to public_headers if it is no secret"
            )
        return self

    @property
    @override
    def promises(self) -> Promises:
        window_ms = to_ms(self.deduplicates_for) if self.deduplicates_for else 0
        return Promises(deduplicates_for_ms=window_ms, expects_repeats=True)

    @property
    @override
    def uses_address(self) -> bool:
        return self.url is None

    @override
    def check(self, to: str | None, notification: Notification) -> str | None:
        if not notification.body and notification.data is None:
            raise InvalidInput("body: a webhook needs a body or data.")
        return self.check_address(to)

    @override
    def check_address(self, to: str | None) -> str | None:
        if self.url is not None:
            return to
        if to is None:
            raise InvalidInput("to: is required, and must be a URL, since this webhook channel has no url of its own.")
        url = self.check_url(to)
        if self.allow_urls is not None and not any(_is_under_prefix(url, prefix) for prefix in self.allow_urls):
            raise InvalidInput(
                "to: is not under any of the channel's allow_urls. Add it there, or use another channel."
            )
        return to

    @override
    def get_unsent_fields(self, notification: Notification) -> dict[str, str]:
        reason = "a webhook sends only body or data"
        data_reason = "a webhook sends only one of body and data" if notification.body else None
        return find_unsent_fields(notification, attachments=reason, html=reason, data=data_reason)

    @override
    def destination(self, to: str | None) -> str | None:
        return super().destination(to) if self.url is None else None

    @override
    async def send(self, message: Message) -> Outcome:
        url, headers, signer, kinds_by_status = self._request_template
        if url is None and self.allow_urls is not None:
            try:
                self.check_address(message.to)
            except InvalidInput as error:
                return build_bad_address_outcome(error)
        body = message.body.encode() if message.body else to_json(message.data)
        timestamp = str(int(time.time()))
        headers = {**headers, "webhook-id": message.handoff_key, "webhook-timestamp": timestamp}
        if signer:
            headers["webhook-signature"] = signer.compute_signature(message.handoff_key, timestamp, body)
        if message.traceparent and is_traceparent(message.traceparent):
            headers["traceparent"] = message.traceparent
        if url is None:
            response = await self.guarded_post(message.to or "", headers, body)
        else:
            response = await self.client.request("POST", url, headers, body)
        if isinstance(response, Outcome):
            return set_default_party(response, "destination")
        kind = kinds_by_status[response.status]
        if kind not in ACCEPTED_OUTCOMES:
            outcome = response.outcome(kind)
            # A URL that is gone takes no message of any category.
            outcome.all_categories = kind is OutcomeKind.OPTED_OUT and response.status == 410
            return set_default_party(outcome, "destination")
        if (replayed := response.header("idempotent-replayed")) and replayed.lower() == "true":
            kind = OutcomeKind.DUPLICATE
        return Outcome(kind, None, None, response.header("x-request-id"))

    @cached_property
    def _request_template(self) -> _RequestTemplate:
        """The values that are the same for every send."""
        url = None if self.url is None else parse_url(self.url.get_secret_value())
        headers = {"content-type": "application/json"}
        headers |= {name.lower(): value.strip() for name, value in self.public_headers.items()}
        headers |= {name.lower(): value.get_secret_value().strip() for name, value in self.headers.items()}
        # A 410 from a recipient's URL is an opt-out. From the configured URL, it is for the operator to fix.
        gone_kind = OutcomeKind.OPTED_OUT if url is None else OutcomeKind.CHANNEL_FAULT
        table: dict[int | str, OutcomeKind] = {**_OUTCOME_KINDS_BY_STATUS, "410": gone_kind, **self.statuses}
        kinds_by_status = [
            table.get(str(status)) or table.get(f"{status // 100}xx", OutcomeKind.UNCERTAIN) for status in range(1000)
        ]
        return _RequestTemplate(url, headers, Signer(self.secret) if self.secret else None, kinds_by_status)
