"""The pages and downloads of the latest checkpoint and of a delivery's proof."""

from starlette.responses import Response

from sendbook.ledger.domain.errors import NotFound
from sendbook.ledger.domain.times import to_datetime
from sendbook.ledger.proofs.notes import Checkpoint
from sendbook.ledger.proofs.proof import Proof
from sendbook.web.console.context import AuthenticatedContext
from sendbook.web.console.delivery import get_requested_delivery


def render_checkpoint(context: AuthenticatedContext) -> Response:
    context.require_whole_ledger()
    checkpoint = context.ledger.latest_checkpoint()
    has_newer_events = bool(checkpoint and context.ledger.event_page(checkpoint.size, 1).events)
    return context.render_template("checkpoint.html", checkpoint=checkpoint, has_newer_events=has_newer_events)


def download_checkpoint(context: AuthenticatedContext) -> Response:
    context.require_whole_ledger()
    if (checkpoint := context.ledger.latest_checkpoint()) is None:
        raise NotFound("no checkpoint has been signed yet.")
    return _build_download(f"sendbook-{checkpoint.size}.checkpoint", checkpoint.note, "text/plain")


def render_proof(context: AuthenticatedContext) -> Response:
    proof = _build_proof(context, include_content=False)
    events = [(event, to_datetime(event.at)) for event in proof.events]
    checkpoint_size = Checkpoint.parse_unverified(proof.checkpoint).size
    return context.render_template("proof.html", proof=proof, events=events, checkpoint_size=checkpoint_size)


def download_proof(context: AuthenticatedContext) -> Response:
    if include_content := "content" in context.params:
        context.require_scope("content")
    proof = _build_proof(context, include_content=include_content)
    return _build_download(f"{proof.id}.proof.json", proof.model_dump_json(), "application/json")


def _build_proof(context: AuthenticatedContext, *, include_content: bool) -> Proof:
    delivery_id, sign = get_requested_delivery(context).id, context.principal.signs_checkpoints
    return context.ledger.prove(delivery_id, tenant=context.tenant, content=include_content, sign=sign)


def _build_download(filename: str, text: str, media_type: str) -> Response:
    headers = {"content-disposition": f'attachment; filename="{filename}"'}
    return Response(text, headers=headers, media_type=media_type)
