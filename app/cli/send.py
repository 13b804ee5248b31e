"""The `send` and `inbox` commands."""

import mimetypes
from pathlib import Path
from typing import Annotated, Any

import typer

from sendbook.cli import context, output, parameters
from sendbook.cli.parameters import build_option
from sendbook.commands.drain_inbox import RejectedInboxRow
from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.domain.notification import CONTENT_TOO_LARGE_MESSAGE, MAX_CONTENT_BYTES, Notification
lazy from sendbook.importing.json_rows import parse_json


def send_notification(
    key: Annotated[str, build_option("Your stable name for this message. Sending it again sends nothing.")],
    channel: Annotated[str | None, build_option("A channel in the config file.", "NAME")] = None,
    to: Annotated[str | None, build_option("The recipient.", "ADDRESS")] = None,
    subject: Annotated[str | None, build_option("A subject or title.")] = None,
    body: Annotated[str | None, build_option("The text. A webhook sends it byte for byte.")] = None,
    body_file: Annotated[Path | None, build_option("Take the body from a UTF-8 file.", "FILE")] = None,
    html: Annotated[str | None, build_option("The HTML of an email.")] = None,
    data: Annotated[str | None, build_option("Structured content.", "JSON")] = None,
    attach: Annotated[list[Path] | None, build_option("A file to attach. Can be repeated.", "FILE")] = None,
    kind: Annotated[str | None, build_option("A permanent label, such as order.shipped.", "NAME")] = None,
    tenant: Annotated[str | None, build_option("Whose message it is. Keys are unique for a tenant.", "NAME")] = None,
    ref: Annotated[str | None, build_option("A business reference to search by.")] = None,
    category: Annotated[str | None, build_option("The scope of an opt-out, such as newsletter.", "NAME")] = None,
    priority: Annotated[int, typer.Option(help="From -100 to 100. Higher goes first.")] = 0,
    ordering_key: Annotated[str | None, build_option("Messages that share it go one at a time.")] = None,
    sequence: Annotated[int | None, build_option("Its position among those, lowest first.", "N")] = None,
    send_at: Annotated[str | None, build_option("Not before this time, as in 2027-01-31T09:00:00Z.", "TIME")] = None,
    expires_at: Annotated[str | None, build_option("Not after this time.", "TIME")] = None,
    target: Annotated[list[str] | None, build_option("One of several targets.", "CHANNEL[:ADDRESS]")] = None,
    fallback: Annotated[bool, typer.Option("--fallback", help="Try the targets in turn, not all at once.")] = False,
    fallback_if_uncertain: Annotated[
        bool, typer.Option("--fallback-if-uncertain", help="Go on even if the last target may have it.")
    ] = False,
    timeout: Annotated[
        list[str] | None, build_option("When to fall back, as in 30s: for every target, or one for each.", "DURATION")
    ] = None,
) -> None:
    """Record a notification, for a worker to deliver."""
    fields = {name: value for name, value in locals().items() if name in Notification.model_fields}
    if body_file:
        if body is not None:
            raise typer.BadParameter("give --body or --body-file, not both.")
        fields["body"] = _read_body(body_file)
    fields["data"] = None if data is None else _parse_data(data)
    fields["attachments"] = [_read_attachment(path) for path in attach or ()]
    fields["targets"] = _parse_targets(target or [], timeout or [])
    notification = Notification.parse(fields)
    with context.open_ledger_for_sending() as ledger:
        sent = ledger.send(notification)
    message = f"Already recorded as {sent.id}, so nothing more is sent." if sent.duplicate else f"Recorded {sent.id}."
    output.print_result(sent, message)


def _read_content(path: Path) -> bytes:
    """Return the bytes of `path`. Raise InvalidInput, without reading the rest, if it exceeds MAX_CONTENT_BYTES."""
    with path.open("rb") as file:
        content = file.read(MAX_CONTENT_BYTES + 1)
    if len(content) > MAX_CONTENT_BYTES:
        raise InvalidInput(f"{quote_value(str(path))}: {CONTENT_TOO_LARGE_MESSAGE}.")
    return content


def _read_body(path: Path) -> str:
    try:
        return _read_content(path).decode("utf-8-sig")
    except UnicodeError:
        raise InvalidInput(f"{quote_value(str(path))} is not UTF-8 text. Save it as UTF-8.") from None


def _read_attachment(path: Path) -> dict[str, Any]:
    content_type, compression = mimetypes.guess_type(path.name)
    if compression:
        content_type = None  # The guess describes the decompressed content.
    return {"filename": path.name, "content": _read_content(path), "content_type": content_type}


def _parse_data(option_value: str) -> Any:
    try:
        return parse_json(option_value)
    except ValueError as error:
        raise InvalidInput(f"data: {error}") from None


def _parse_targets(option_values: list[str], timeouts: list[str]) -> list[dict[str, str]]:
    targets = list(map(_parse_target, option_values))
    if len(timeouts) > len(targets):
        raise typer.BadParameter(f"got {len(timeouts)} --timeout for {len(targets)} --target. Give at most one each.")
    for target, timeout in zip(targets, timeouts * len(targets) if len(timeouts) == 1 else timeouts, strict=False):
        target["timeout"] = timeout
    return targets


def _parse_target(option_value: str) -> dict[str, str]:
    channel, separator, address = option_value.partition(":")
    return {"channel": channel, "to": address} if separator else {"channel": channel}


def list_rejected_inbox_rows(limit: parameters.Limit = None) -> None:
    """List the inbox rows that were set aside as malformed or in conflict."""
    with context.open_ledger() as ledger:
        output.print_listing(ledger.set_aside(), _build_rejection_row, "No row has been set aside.", limit)


def _build_rejection_row(row: RejectedInboxRow) -> output.TableRow:
    return {"Row": row.id, "Reason": row.reason, "Begins": row.notification[:80]}
