"""Routes for proofs, checkpoints and erasure."""

from typing import Annotated, Any

from pydantic import Field

from sendbook.commands.erase import Erasure
from sendbook.ledger.domain.errors import NotFound
from sendbook.ledger.domain.notification import Address, Label
from sendbook.ledger.proofs.proof import Proof
from sendbook.ledger.proofs.report import SignedCheckpoint
from sendbook.web.auth import Caller, MissingScopeError, create_authenticated_router, require_scope
from sendbook.web.routes.models import ReasonBody

router = create_authenticated_router("Audit and privacy")


class ErasureRequest(ReasonBody):
    """`to` is one or more addresses of a single data subject. With `preview`, nothing changes.

    With the `position` of a preview, data that was recorded after it is counted and left in place.
    """

    to: Address | Annotated[list[Address], Field(min_length=1, max_length=100)]
    tenant: Label | None = None
    preview: bool = False
    position: int | None = None


@router.get("/deliveries/{id:path}/proof", name="prove", openapi_extra=require_scope("read"))
def get_proof(caller: Caller, id: str, tenant: Label | None = None, content: bool = False) -> Proof:
    """Return an inclusion proof for a notification's events. With `content`, include its addresses and message."""
    if content and not caller.principal.reads_content:
        raise MissingScopeError("content")
    tenant = caller.resolve_tenant(tenant)
    return caller.ledger.prove(id, tenant=tenant, content=content, sign=caller.principal.signs_checkpoints)


@router.get("/checkpoint", name="latest_checkpoint", openapi_extra=require_scope("read"))
def get_latest_checkpoint(caller: Caller) -> SignedCheckpoint:
    """Return the latest signed checkpoint, which holds the log's size and root hash."""
    if (checkpoint := caller.ledger.latest_checkpoint()) is None:
        raise NotFound("no checkpoint has been signed yet. `sendbook checkpoint` signs one.")
    return checkpoint


@router.post("/erasures", name="erase", openapi_extra=require_scope("admin"))
def erase_subject(caller: Caller, body: ErasureRequest) -> Erasure:
    """Permanently erase a data subject's addresses and messages, and cancel their pending deliveries."""
    arguments: dict[str, Any] = dict(body) | {"tenant": caller.resolve_tenant(body.tenant)}
    return caller.ledger.erase(**arguments, actor=caller.principal.name)
