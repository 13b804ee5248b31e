"""Provider callbacks and unsubscribe links. A signature authenticates each request, so they require no API key."""

import logging
from collections.abc import AsyncIterator

from anyio import to_thread
from fastapi import APIRouter, Depends
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from sendbook.channels.base import Channel, ReceiptRequest, UnverifiedReceipt
from sendbook.ledger.domain.errors import InvalidInput, NotFound, quote_value
from sendbook.web.bodies import BodyReader
from sendbook.web.problems import OverloadedError
from sendbook.web.state import get_app_state

logger = logging.getLogger("sendbook.web")
_PAGE_TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark"><title>{title}</title>
<style>body{{font:1.1rem/1.5 system-ui,sans-serif;max-width:28rem;margin:15vh auto;padding:0 1.5rem}}
button{{font:inherit;padding:.6em 1.4em;cursor:pointer}}</style>
<main><h1>{title}</h1><p>{text}</p>{form}</main></html>"""
_UNSUBSCRIBE_FORM = '<form method="post"><button name="List-Unsubscribe" value="One-Click">Unsubscribe</button></form>'
_PAGE_HEADERS = frozendict(
    {
        "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
        "X-Robots-Tag": "noindex",
    }
)


async def _acquire_request_slot(request: Request) -> AsyncIterator[None]:
    request_budget = get_app_state(request).signed_request_budget
    if not request_budget.remaining:
        raise OverloadedError
    request_budget.remaining -= 1
    try:
        yield
    finally:
        request_budget.remaining += 1


router = APIRouter(tags=["Signed"], dependencies=[Depends(_acquire_request_slot)])


@router.post(
    "/receipts/{channel}",
    name="provider_receipts",
    response_class=Response,
    response_description="Verified and committed.",
    responses={204: {"description": "The same, for Twilio."}},
)
async def receive_provider_receipts(request: Request, channel: str) -> Response:
    """Record the receipts in a provider's callback. The channel verifies the signature against the raw body."""
    state = get_app_state(request)
    # An unknown name is treated as a channel without receipts, so that the response reveals no channel's name.
    channel_instance = state.ledger.channels.get(channel) or Channel()
    limits, content_length = state.limits, request.headers.get("content-length", "").encode()
    with BodyReader(state.signed_body_budget) as body_reader:
        raw_body = await body_reader.read(request, content_length, limits.other_bytes, limits.body_seconds)
        callback = ReceiptRequest(raw_body, dict(request.headers), request.scope["query_string"].decode("latin-1"))
        try:
            verified_receipts = await channel_instance.read_receipts(callback)
        except UnverifiedReceipt as error:
            cause = error if channel in state.ledger.channels else "no channel has that name."
            logger.warning("Rejected a callback for the channel %s: %s", quote_value(channel), cause)
            raise UnverifiedReceipt("the callback could not be verified. The server's log has the cause.") from None
        receipts = [receipt.model_copy(update={"channel": channel}) for receipt in verified_receipts]
        try:
            await to_thread.run_sync(state.ledger.receipts, receipts)
        except InvalidInput as error:
            # Only a single receipt raises. A provider can't correct it, so it is stored for the operator.
            unreadable = {"kind": "unreadable", "channel": channel, "code": "malformed", "detail": str(error)}
            await to_thread.run_sync(state.ledger.receipt, unreadable)
    return Response(status_code=channel_instance.receipt_status)


@router.get("/unsubscribe/{token}", name="ask_to_unsubscribe", response_class=HTMLResponse)
async def render_unsubscribe_form(token: str) -> Response:
    """Return a confirmation form. This changes nothing, because mail scanners follow every link."""
    return _render_page("Unsubscribe", "Press the button to stop getting messages of this kind.", _UNSUBSCRIBE_FORM)


@router.post(
    "/unsubscribe/{token}",
    name="unsubscribe",
    response_class=HTMLResponse,
    responses={404: {"description": "This ledger did not issue the token.", "content": {"text/html": {}}}},
)
def unsubscribe_recipient(request: Request, token: str) -> Response:
    """Unsubscribe the recipient with one click (RFC 8058). The request is idempotent."""
    try:
        get_app_state(request).ledger.unsubscribe(token)
    except NotFound:
        text = "It may have been cut short. Open it again from the message."
        return _render_page("This link doesn't work", text, status=404)
    return _render_page("You are unsubscribed", "You won't get any more messages of this kind.")


def _render_page(title: str, text: str, form: str = "", status: int = 200) -> Response:
    return HTMLResponse(_PAGE_TEMPLATE.format(title=title, text=text, form=form), status, _PAGE_HEADERS)
