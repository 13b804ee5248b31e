"""Identifies a data subject from a caller's arguments, and erases their personal data."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from sendbook.address_normalization import AddressNormalizer
from sendbook.commands.audit_info import AuditInfo
from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.drain_inbox import drain_inbox
from sendbook.commands.erase import Erasure, SubjectEraser
from sendbook.commands.preview_position import parse_preview_bound
from sendbook.filter_validation import find_tenant_error
from sendbook.ledger.domain.data_subject import DataSubject
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.notification import Address, InputModel, Label
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner


class _SubjectSelector(InputModel):
    to: Annotated[list[Address], Field(min_length=1, max_length=100)]
    tenant: Label | None


def parse_data_subject(normalizer: AddressNormalizer, to: str | Iterable[str], tenant: str | None) -> DataSubject:
    """Return the subject that has the addresses in `to`, both as typed and in their stored forms."""
    selector = _SubjectSelector.parse({"to": [to] if isinstance(to, str) else to, "tenant": tenant})
    stored_addresses = [*normalizer.resolve_address(address, selector.tenant) for address in selector.to]
    return DataSubject([*selector.to, *stored_addresses], selector.tenant)


def erase_data_subject(
    store: Store,
    policies: ChannelPolicies,
    view_runner: ViewRunner,
    subject: DataSubject,
    audit_info: AuditInfo,
    *,
    mentions: bool,
    preview: bool,
    position: int | None,
    validates_tenant: bool,
) -> Erasure:
    if subject.is_mentioned_in(audit_info.actor):
        raise InvalidInput(
            'actor: is stored permanently, so it must not contain the address to erase. Use a label such as "customer".'
        )
    bound = parse_preview_bound(store, position)
    if validates_tenant and (error := find_tenant_error(store, view_runner, subject.tenant)):
        # A tenant with no delivery can still have inbox rows or unmatched receipts.
        found = SubjectEraser(store, view_runner, subject, audit_info, mentions, True, bound).erase_subject()
        if not (found.inbox_rows or found.unmatched_receipts or found.recorded_after_preview):
            raise error
    if not preview:
        # Once a pending send is in the log, its cancellation is recorded and its key cannot send it again.
        drained_positions: set[int] = set()
        drain_inbox(store, policies, None, drained_positions)
        bound = bound._replace(drained=drained_positions)
    return SubjectEraser(store, view_runner, subject, audit_info, mentions, preview, bound).erase_subject()
