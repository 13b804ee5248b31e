"""The `channels` and `channels test` commands."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from sendbook.channels.base import Channel
from sendbook.channels.settings import Retry
from sendbook.cli import context, output
from sendbook.cli.parameters import build_option
from sendbook.config import build_channel_policies, load_config
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.outcome import ACCEPTED_OUTCOMES, OutcomeKind
from sendbook.ledger.domain.times import format_duration
lazy from sendbook.client import Ledger

channels_group = typer.Typer()

_RESULT_EVENT_TYPES = (ev.SinkAccepted.type, ev.AttemptFailed.type, ev.AttemptUncertain.type, ev.Suppressed.type)
# The key None means that no attempt was made.
_ADVICE_BY_OUTCOME = frozendict(
    {
        OutcomeKind.ACCEPTED: "The channel works. Acceptance isn't delivery, so check that the message arrived.",
        OutcomeKind.DUPLICATE: "The provider took a new message for one that it had. Check how it tells them apart.",
        OutcomeKind.TRANSIENT: "A worker would retry this. If it lasts, check the provider's address and the network.",
        OutcomeKind.RATE_LIMITED: "A worker would retry this. Set rate_limit to stay under the provider's limit.",
        OutcomeKind.CHANNEL_FAULT: "The fault is on our side. Check this channel's credentials and settings.",
        OutcomeKind.UNCERTAIN: "The message may or may not have arrived. If this lasts, try a longer timeout.",
        OutcomeKind.INVALID_ADDRESS: "A worker would not retry this. Try another address.",
        OutcomeKind.MAILBOX_FULL: "A worker would not retry this. The mailbox is full, so try another address.",
        OutcomeKind.UNDELIVERABLE: "A worker would not retry this. The provider can't reach this address; try another.",
        OutcomeKind.CONTENT_REJECTED: (
            "A worker would not retry this. Try content that the receiver expects, with --body."
        ),
        OutcomeKind.OPTED_OUT: "A worker would suppress this recipient. Try another address.",
        OutcomeKind.POLICY: "A worker would not retry this. Check the provider's rules for this sender and recipient.",
        None: "Nothing was sent. Use an address that is in allow_only.",
    }
)
# The advice for a channel fault that concerns another party.
_ADVICE_BY_PARTY: frozendict[str, str] = frozendict(
    destination="A worker would retry this. The receiver rejected it: check the URL and the credentials it expects.",
    recipient="A worker would retry this. Try another address; if all fail, check this channel's credentials.",
)


@channels_group.callback(invoke_without_command=True)
def list_channels(typer_context: typer.Context) -> None:
    """Check the config file, and list its channels with their capabilities."""
    if typer_context.invoked_subcommand is not None:
        return
    config, channels = load_config(context.require_config_path(), {})
    descriptions = (_describe_channel(name, config.channels[name]["type"], channels[name]) for name in channels)
    output.print_listing(descriptions, _build_channel_row, "No channel is configured.", len(channels))


def _describe_channel(name: str, channel_type: str, channel: Channel) -> dict[str, Any]:
    limits = {"concurrency": channel.concurrency, "rate_limit": channel.rate_limit}
    return {"name": name, "type": channel_type, **channel.promises._asdict(), **limits}


def _build_channel_row(description: dict[str, Any]) -> output.TableRow:
    window_ms, rate_per_second = description["deduplicates_for_ms"], description["rate_limit"]
    return {
        "Channel": description["name"],
        "Type": description["type"],
        "Deduplicates": f"for {format_duration(window_ms)}" if window_ms else False,
        "Collapses": description["collapses"],
        "Looks up": description["looks_up"],
        "Confirms": description["confirms"],
        "Concurrency": description["concurrency"],
        "Rate limit": rate_per_second and f"{rate_per_second:g}/s",
    }


@channels_group.command("test")
def send_test_message(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A channel in the config file.")],
    to: Annotated[str | None, build_option("The recipient.", "ADDRESS")] = None,
    subject: Annotated[str, typer.Option(help="The subject or title.", metavar="TEXT")] = "A test from Sendbook",
    body: Annotated[str, typer.Option(help="The text.", metavar="TEXT")] = '{"text": "A test from Sendbook"}',
) -> None:
    """Send one message, once, and explain the result. It is not recorded in your ledger."""
    config, channels = load_config(context.require_config_path(), {})
    if name not in channels:
        raise build_channel_policies(config, channels).build_unknown_channel_error(name)
    channel = channels[name].model_copy(update={"retry": Retry(max_attempts=1)})
    # A temporary ledger applies the same timeout, redaction and allow-list as a worker does.
    with (
        tempfile.TemporaryDirectory() as directory,
        Ledger(Path(directory, "test.db"), {"allow_only": config.allow_only}, channels={name: channel}) as ledger,
    ):
        id = ledger.send(key=Path(directory).name, channel=name, to=to, subject=subject, body=body).id
        ledger.work(drain=True)
        attempt = next(iter(ledger.status(id).attempt_log), None)
        history_text = next((line.text for line in ledger.history(id) if line.type in _RESULT_EVENT_TYPES), "")
    outcome = attempt.outcome if attempt else None
    attempt_fields = attempt.model_dump(include={"code", "party", "provider_id"}) if attempt else {}
    advice = _ADVICE_BY_OUTCOME[outcome]
    if attempt and attempt.party and outcome is OutcomeKind.CHANNEL_FAULT:
        advice = _ADVICE_BY_PARTY.get(attempt.party, advice)
    result = {"result": outcome or "suppressed", **attempt_fields, "text": history_text, "advice": advice}
    output.print_result(result, history_text, advice)
    if outcome not in ACCEPTED_OUTCOMES:
        raise typer.Exit(1)
