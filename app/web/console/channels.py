"""The channels page, with each channel's holds and statistics, and its pause and resume forms."""

from collections import defaultdict

from starlette.responses import Response

from sendbook.client import list_served_channels
from sendbook.ledger.domain.flow_control import ALL_CHANNELS
from sendbook.projections.queries.resume_text import describe_resume_effects
from sendbook.web.console.context import AuthenticatedContext
from sendbook.web.console.overview import count_waiting_deliveries
from sendbook.web.console.pagination import PAGE_SIZE

_RESULT_NOTICES = frozendict(
    {
        "paused": "{} is paused. Attempts in flight will finish, and new messages will wait.",
        "already-paused": "{} was already paused.",
        "resumed": "{} is resumed.",
        "not-paused": "{} had no pause of its own, so nothing changed.",
    }
)


def render_channels(context: AuthenticatedContext) -> Response:
    """Return the channels page. For a tenant, it lists only the channels that the tenant has used."""
    stats_by_channel = context.ledger.stats(window="24h", step="1h", tenant=context.tenant).channels
    holds_by_channel = defaultdict(list)
    for hold in context.list_holds():
        holds_by_channel[hold.channel].append(hold)
    configured_channels = () if context.tenant else context.ledger.channels
    channel_names = {*stats_by_channel, *holds_by_channel, *configured_channels}
    global_holds = holds_by_channel[ALL_CHANNELS]
    return context.render_template(
        "channels.html",
        channel_names=sorted(channel_names - {ALL_CHANNELS}),
        stats_by_channel=stats_by_channel,
        count_waiting_deliveries=count_waiting_deliveries,
        holds_by_channel=holds_by_channel,
        global_holds=global_holds,
        global_pause=next((hold for hold in global_holds if hold.kind == "pause"), None),
        unserved_channels=() if context.tenant else channel_names - list_served_channels(context.ledger),
        max_listed_destinations=PAGE_SIZE,
    )


def pause_channel(context: AuthenticatedContext) -> Response:
    channel = _require_channel(context)
    result = context.ledger.pause(channel, **context.audit_info)
    return context.redirect_to(
        "/channels", _describe_result(result, channel), "success" if result == "paused" else "info"
    )


def resume_channel(context: AuthenticatedContext) -> Response:
    channel = _require_channel(context)
    holds_before = context.ledger.holds(masked=True)
    result = context.ledger.resume(channel, **context.audit_info)
    notes = describe_resume_effects(channel, holds_before, context.ledger.holds(masked=True))
    sentences = notes if result == "still-paused" else [_describe_result(result, channel), *notes]
    if notes:
        return context.redirect_to("/channels", " ".join(sentences), "warning")
    return context.redirect_to("/channels", sentences[0], "success" if result == "resumed" else "info")


def _require_channel(context: AuthenticatedContext) -> str:
    context.require_whole_ledger()
    return str(context.require_params("channel")["channel"])


def _describe_result(result: str, channel: str) -> str:
    return _RESULT_NOTICES[result].format("Sending as a whole" if channel == ALL_CHANNELS else f"The channel {channel}")
