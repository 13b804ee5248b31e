"""Verify and parse Twilio's callbacks: a message status, or an inbound STOP or START."""

import hmac
from base64 import b64encode
from collections.abc import Iterator, Mapping
from functools import partial
from urllib.parse import parse_qsl, urlsplit

from pydantic import SecretStr

from sendbook.channels.base import ReceiptRequest, UnverifiedReceipt
from sendbook.channels.provider_events import read_event
from sendbook.ledger.domain.outcome import clean_code
from sendbook.ledger.domain.receipt import BounceCause, Receipt, ReceiptKind

_HASHES_BY_ALGORITHM = frozendict({"HMAC_SHA1": "sha1", "HMAC_SHA256": "sha256"})
_RECEIPT_KINDS_BY_STATUS: frozendict[str, ReceiptKind] = frozendict(
    {
        "accepted": "accepted",
        "scheduled": "accepted",
        "queued": "accepted",
        "sending": "accepted",
        "sent": "accepted",
        "delivered": "delivered",
        "read": "delivered",
        "undelivered": "bounced",
        "failed": "bounced",
        "canceled": "bounced",
    }
)
_UNSUBSCRIBED_ERROR = "21610"
_CAUSES_BY_ERROR: frozendict[str, BounceCause] = frozendict(
    {
        "21211": "invalid-address",
        "21614": "invalid-address",
        "30005": "invalid-address",
        "30006": "invalid-address",
        "30007": "content-rejected",
        "30019": "content-rejected",
        "30036": "expired",
        **dict.fromkeys((_UNSUBSCRIBED_ERROR, "21408", "21612", "30002", "30004", "30032", "30034", "30450"), "policy"),
    }
)
_OPT_OUT_TYPES_BY_KEYWORD = frozendict(
    {
        **dict.fromkeys(("STOP", "STOPALL", "UNSUBSCRIBE", "CANCEL", "END", "QUIT", "OPTOUT", "REVOKE"), "STOP"),
        **dict.fromkeys(("START", "UNSTOP", "YES"), "START"),
    }
)
_RECEIPT_KINDS_BY_OPT_OUT_TYPE: frozendict[str, ReceiptKind] = frozendict(STOP="opted-out", START="opted-in")


def read_callback(
    request: ReceiptRequest, url: str, auth_token: SecretStr, shared_keys: Mapping[str, SecretStr]
) -> list[Receipt]:
    """Return the receipts in `request`. Raise UnverifiedReceipt unless it is signed for `url`."""
    form = parse_qsl(request.body.decode(errors="replace"), keep_blank_values=True)
    secret, algorithm = _select_signing_key(request, auth_token, shared_keys)
    query = f"?{request.query}" if request.query else ""
    form_text = "".join(name + value for name, value in sorted(set(form)))
    signature = request.headers.get("x-twilio-signature", "").encode(errors="replace")
    for signed_url in _get_url_variants(url):
        signed_content = (signed_url + query + form_text).encode(errors="replace")
        digest = hmac.digest(secret.get_secret_value().encode(), signed_content, algorithm)
        if hmac.compare_digest(b64encode(digest), signature):
            return read_event(dict(form), partial(parse_receipts, dict(parse_qsl(request.query)).get("id")))
    raise UnverifiedReceipt("the signature doesn't match. Check that receipt_url is the URL that Twilio calls.")


def _select_signing_key(
    request: ReceiptRequest, auth_token: SecretStr, shared_keys: Mapping[str, SecretStr]
) -> tuple[SecretStr, str]:
    """Return the secret and the hash name that the request's signature settings select."""
    header = request.headers.get("x-twilio-webhooks-signature-settings")
    if not header:
        return auth_token, "sha1"
    settings = dict(parse_qsl(header.replace(" ", ""), separator=","))
    secret = shared_keys.get(settings.get("key", ""))
    algorithm = _HASHES_BY_ALGORITHM.get(settings.get("algorithm", "HMAC_SHA1").upper())
    if not (secret and algorithm):
        raise UnverifiedReceipt("the signature's algorithm is unknown, or its key is not in shared_keys.")
    return secret, algorithm


def _get_url_variants(url: str) -> tuple[str, str]:
    """Return `url` without and with its port, because Twilio may sign either form."""
    parts = urlsplit(url)
    host = parts.netloc.removesuffix(f":{parts.port}")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return parts._replace(netloc=host).geturl(), parts._replace(netloc=f"{host}:{port}").geturl()


def parse_receipts(handoff_key: str | None, form: dict[str, str]) -> Iterator[Receipt]:
    sid, status = form["MessageSid"], form.get("MessageStatus") or form["SmsStatus"]
    if status in ("received", "receiving"):
        keyword = form.get("Body", "").strip(" \t\r\n.!").upper()
        opt_out_type = form.get("OptOutType") or _OPT_OUT_TYPES_BY_KEYWORD.get(keyword, "")
        if opt_kind := _RECEIPT_KINDS_BY_OPT_OUT_TYPE.get(opt_out_type):
            name = opt_out_type.lower()
            yield Receipt(kind=opt_kind, to=form["From"], code=name, event_id=f"{sid}:{name}", all_categories=True)
        return
    kind, error = _RECEIPT_KINDS_BY_STATUS[status], form.get("ErrorCode", "")
    build_receipt = partial(Receipt, id=handoff_key, provider_id=sid, to=form.get("To") or None)
    code = clean_code(f"twilio-{error}" if error else status)
    cause = _CAUSES_BY_ERROR.get(error, "undeliverable") if kind == "bounced" else None
    yield build_receipt(kind=kind, cause=cause, code=code, event_id=f"{sid}:{status}")
    if error == _UNSUBSCRIBED_ERROR:
        yield build_receipt(kind="opted-out", code=code, event_id=f"{sid}:stop", all_categories=True)
