"""The Ledger class, which is Sendbook's Python API. Its methods parse their arguments and delegate."""

import builtins
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from random import Random
from types import LazyImportType
from typing import IO, Any, BinaryIO, Literal, Self, Unpack

# Opening a ledger needs only the eager imports. The rest are lazy, for a fast start.
from sendbook.config import ChannelSource, ConfigSource, build_channel_policies, load_config
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.recipient import MANUAL
from sendbook.ledger.store.backends.connect import connect_database
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store
lazy from sendbook.address_normalization import AddressNormalizer
lazy from sendbook.audit.auditor import Auditor
lazy from sendbook.auth import Credentials, Principal
lazy from sendbook.bounces import RecordedBounce, record_bounce_reports
lazy from sendbook.channels.bounces import BounceReport, PathName, read_bounces
lazy from sendbook.commands.bulk import BulkCommand, BulkResult, RetryRate
lazy from sendbook.commands.cancel import cancel_notification
lazy from sendbook.commands.copy import Copied, copy_ledger
lazy from sendbook.commands.dispatch.claim import Claim
lazy from sendbook.commands.dispatch.dispatcher import Dispatcher
lazy from sendbook.commands.drain_inbox import RejectedInboxRow, to_inbox_values
lazy from sendbook.commands.erase import Erasure
lazy from sendbook.commands.find_deliveries import find_deliveries
lazy from sendbook.commands.group_commit import ThreadGroupCommit
lazy from sendbook.commands.mark_restored import Restored, mark_restored
lazy from sendbook.commands.pause import ResumeResult, pause_channel, resume_channel
lazy from sendbook.commands.rebuild import Rebuilt, list_built_in_names, rebuild_ledger
lazy from sendbook.commands.receipts import ReceiptResult
lazy from sendbook.commands.retry import Retried, RetryCommand, RetryOptions
lazy from sendbook.commands.send import Intent, Sent, prepare_intent, route_notification
lazy from sendbook.commands.send_many import PartlyRefused, SentMany, send_many
lazy from sendbook.commands.unsubscribe import unsubscribe_recipient
lazy from sendbook.diagnostics import Diagnosis, run_diagnostics
lazy from sendbook.export import open_unless_protected, resolve_export_format, select_deliveries
lazy from sendbook.filter_validation import reject_mistyped_filters
lazy from sendbook.interventions import parse_audit_info, require_known_channel, retry_single_delivery
lazy from sendbook.keywords import (
    ExportFilters,
    Filters,
    NotificationFields,
    NotificationLike,
    ReceiptFields,
    ReceiptLike,
)
lazy from sendbook.ledger.domain.addresses import Medium
lazy from sendbook.ledger.domain.content import encode_message
lazy from sendbook.ledger.domain.delivery import Delivery
lazy from sendbook.ledger.domain.interventions import CancelResult
lazy from sendbook.ledger.domain.message import Message
lazy from sendbook.ledger.domain.notification import Notification
lazy from sendbook.ledger.domain.outcome import Outcome
lazy from sendbook.ledger.domain.times import to_ms
lazy from sendbook.ledger.proofs.files import PathLike
lazy from sendbook.ledger.proofs.proof import Proof
lazy from sendbook.ledger.proofs.report import SignedCheckpoint, Verification
lazy from sendbook.ledger.store.backends.base import Clock
lazy from sendbook.own_sender import OwnSender
lazy from sendbook.privacy import erase_data_subject, parse_data_subject
lazy from sendbook.projections.engine.custom_projection import Projection
lazy from sendbook.projections.engine.custom_registry import ProjectionRegistry
lazy from sendbook.projections.engine.runner import ProgressCallback, ViewRunner
lazy from sendbook.projections.queries.alerts import Alert, evaluate_alerts
lazy from sendbook.projections.queries.as_of import resolve_as_of
lazy from sendbook.projections.queries.dead_letters import DeadLetterGroup, count_dead_letters
lazy from sendbook.projections.queries.export import ExportFormat, Totals, compute_totals, write_export
lazy from sendbook.projections.queries.feed import EventPage, LogEntry, get_event_page, iter_log_entries
lazy from sendbook.projections.queries.history import History, build_history
lazy from sendbook.projections.queries.holds import Hold, HoldsQuery, list_holds
lazy from sendbook.projections.queries.search import SearchQuery, search_deliveries
lazy from sendbook.projections.queries.stats import Stats, StatsQuery, compute_stats
lazy from sendbook.projections.queries.status import DeliveryStatus, build_statuses, get_primary_delivery
lazy from sendbook.projections.queries.subject_export import PersonRecord, iter_subject_records
lazy from sendbook.projections.queries.suppressions import Suppression
lazy from sendbook.projections.queries.unmatched_receipts import UnmatchedReceipt, iter_unmatched_receipts
lazy from sendbook.projections.views.catalog import create_built_in_views
lazy from sendbook.receipts import record_raw_receipts
lazy from sendbook.suppressions import LiftRequest, LiftResult, SuppressionList, SuppressRequest
lazy from sendbook.worker.alerting import Alerting
lazy from sendbook.worker.entry_points import run_worker_blocking
lazy from sendbook.worker.interpreter import tune_interpreter
lazy from sendbook.worker.maintenance import MaintenanceTask
lazy from sendbook.worker.maintenance_tasks import iter_maintenance_tasks
lazy from sendbook.worker.tracing import attach_current_trace
lazy from sendbook.worker.tuning import WorkerTuning
lazy from sendbook.worker.worker import Worker, WorkSummary


class Ledger:
    """A delivery ledger. One instance can be shared by threads, and used after a fork.

    An `id` parameter takes a delivery's ID, or a notification's ID or key. A `tenant` beside it restricts the lookup
    to that tenant. `actor` and `reason` are recorded with an intervention, and `actor` defaults to the current user.
    """

    def __init__(
        self,
        db: str | os.PathLike[str] = "sendbook.db",
        config: ConfigSource = None,
        *,
        channels: Mapping[str, ChannelSource] | None = None,
        create: bool = True,
        clock: Clock | None = None,
        random: Random | None = None,
    ) -> None:
        """Open the ledger at `db`, a SQLite path or a PostgreSQL URL. Create it if needed, unless `create` is False.

        `config` is the path of a TOML file, or a dict of the same shape. `clock` and `random` are for tests: a seeded
        `random` makes a new ledger's secret predictable.
        """
        self.config, self.channels = load_config(config, channels or {})
        self._policies = build_channel_policies(self.config, self.channels)
        self._store = Store(connect_database(db, clock, create=create), random, create=create)

    def close(self) -> None:
        self._store.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Sending

    def send(
        self,
        notification: NotificationLike | None = None,
        /,
        *,
        connection: Any = None,
        **fields: Unpack[NotificationFields],
    ) -> Sent:
        """Record `notification`, or the one that `fields` describe. It is durable once this returns.

        With `connection`, write it in that connection's transaction instead, to commit or roll back with it.
        Raise InvalidInput, or Conflict if the key was used with other content.
        """
        intent = self._parse_send_arguments(notification, fields)
        if connection is None:
            return self._group_commit.submit_intent(intent)
        self._store.inbox.insert_row(connection, *to_inbox_values(intent))
        return Sent(intent.id, False)

    def send_many(self, rows: Iterable[NotificationLike], result: SentMany | None = None) -> SentMany:
        """Record `rows` in batches. If some are rejected, record the rest and then raise PartlyRefused.

        Pass an empty `result` to observe progress, or to know what was recorded if the call is interrupted.
        """
        result = SentMany() if result is None else result
        with tune_interpreter():
            send_many(self._store, self._view_runner, rows, self._prepare_intent, result)
        if result.refused:
            raise PartlyRefused(result)
        return result

    def check(self, notification: NotificationLike) -> None:
        """Validate the fields, size and targets of `notification` as `send` does, and record nothing."""
        parsed = Notification.parse(notification)
        route_notification(parsed, self._policies)
        encode_message(parsed)

    def set_aside(self) -> Iterator[RejectedInboxRow]:
        """Stream the inbox rows that were rejected as malformed or conflicting."""
        for rows in self._store.inbox.iter_pages(rejected=True):
            yield from (RejectedInboxRow(row.id, row.notification, row.rejection_reason or "") for row in rows)

    # Delivering

    def work(self, *, drain: bool = False, stop: threading.Event | None = None) -> WorkSummary:
        """Deliver until SIGTERM, Ctrl-C or `stop`. With `drain`, return once nothing is due or in flight."""
        return run_worker_blocking(self._create_worker(stop), drain)

    def claim(self, channel: str, limit: int = 1) -> builtins.list[Claim]:
        """Start up to `limit` attempts for a sender of your own. Report or renew each before its lease expires."""
        return self._own_sender.claim_deliveries(channel, limit)

    def renew(self, claims: Iterable[Claim]) -> builtins.list[Claim]:
        """Extend the leases of `claims`, and return the claims that still hold one."""
        return self._own_sender.renew_claims(claims)

    def report(self, claim: Claim, outcome: Outcome | None) -> None:
        """Record a claim's outcome, from any process. This is idempotent, and a late report is kept as evidence."""
        self.report_many([(claim, outcome)])

    def report_many(self, outcomes: Iterable[tuple[Claim, Outcome | None]]) -> None:
        """Record each pair of claim and outcome as `report` does, in batches."""
        self._own_sender.report_outcomes(outcomes)

    # Reading

    def status(self, id: str, *, tenant: str | None = None, as_of: datetime | str | None = None) -> DeliveryStatus:
        """Return a delivery's status. For several targets, return the first's, or the fallback's that got furthest."""
        time_ms, max_position = resolve_as_of(self._store, as_of)
        delivery = get_primary_delivery(self._find_deliveries(id, tenant, max_position))
        return build_statuses(self._store, [delivery], time_ms, max_position)[0]

    def deliveries(
        self, id: str, *, tenant: str | None = None, as_of: datetime | str | None = None
    ) -> builtins.list[DeliveryStatus]:
        """Return the status of each target of a notification."""
        time_ms, max_position = resolve_as_of(self._store, as_of)
        return build_statuses(self._store, self._find_deliveries(id, tenant, max_position), time_ms, max_position)

    def history(
        self,
        id: str,
        *,
        tenant: str | None = None,
        as_of: datetime | str | None = None,
        for_recipient: bool = False,
        masked: bool = False,
        format_channel: Callable[[str], str] = str,
    ) -> History:
        """Return a readable description of each event.

        `masked` omits addresses, reasons and provider messages. `for_recipient` keeps only what a recipient may see.
        `format_channel` returns the name to show for a channel.
        """
        time_ms, max_position = resolve_as_of(self._store, as_of)
        deliveries = self._find_deliveries(id, tenant, max_position)
        return build_history(
            self._store,
            deliveries,
            time_ms,
            max_position,
            for_recipient=for_recipient,
            masked=masked,
            format_channel=format_channel,
        )

    def message(self, id: str, *, tenant: str | None = None) -> Message | None:
        """Return the recorded subject, body, html, data and attachments, or None if they were erased."""
        return self._store.content.load_message(self._find_deliveries(id, tenant)[0])

    def list(self, /, **filters: Unpack[Filters]) -> Iterator[DeliveryStatus]:
        """Stream the deliveries that match `filters`, oldest first."""
        query = self._normalizer.expand_query(SearchQuery.parse(filters))
        self._view_runner.advance_to_head()
        return search_deliveries(self._store, query)

    def events(
        self, after: int = 0, *, follow: bool = False, stop: threading.Event | None = None
    ) -> Iterator[LogEntry]:
        """Stream the events after the position `after`. With `follow`, wait for new events until `stop` is set."""
        if not 0 <= after < MAX_POSITION:
            raise InvalidInput("after: must be a position in the log, or 0 for its start.")
        return iter_log_entries(self._store, after, follow, stop or threading.Event())

    def event_page(self, after: int = 0, limit: int = 100, *, tenant: str | None = None) -> EventPage:
        """Return a page of the log and the cursor of the next page. With `tenant`, include only its events."""
        if not (0 <= after < MAX_POSITION and 1 <= limit <= 1000):
            raise InvalidInput("after must be a position in the log, or 0 for its start, and limit from 1 to 1000.")
        return get_event_page(self._store, after, limit, tenant)

    # Cancelling and retrying

    def cancel(
        self, id: str, *, tenant: str | None = None, actor: str | None = None, reason: str | None = None
    ) -> CancelResult:
        """Cancel a delivery, or every delivery of a notification. Cancelling a dead letter discards it."""
        audit_info = parse_audit_info(actor, reason)
        delivery_ids = [delivery.id for delivery in self._find_deliveries(id, tenant)]
        return cancel_notification(self._store, delivery_ids, audit_info)

    def retry(
        self,
        id: str,
        *,
        tenant: str | None = None,
        to: str | None = None,
        expires_at: datetime | str | None = None,
        new_copy: bool = False,
        command_key: str | None = None,
        actor: str | None = None,
        reason: str | None = None,
    ) -> Retried:
        """Authorize new attempts for a delivery that has ended. `command_key` makes the call idempotent.

        `to` corrects the address. `new_copy` resends a message that the provider has already accepted.
        """
        options = RetryOptions.parse(
            {"to": to, "expires_at": expires_at, "new_copy": new_copy, "command_key": command_key}
        )
        deliveries = self._find_deliveries(id, tenant)
        return retry_single_delivery(self._store, self._policies, deliveries, options, parse_audit_info(actor, reason))

    def dead_letters(self, *, channel: str | None = None, tenant: str | None = None) -> builtins.list[DeadLetterGroup]:
        """Count the failed deliveries by channel and cause, largest group first. `list` returns a group's members."""
        SearchQuery.parse({"channel": channel, "tenant": tenant})
        self._view_runner.advance_to_head()
        return [DeadLetterGroup(*row) for row in count_dead_letters(self._store, channel, tenant)]

    def retry_all(
        self,
        /,
        *,
        preview: bool = False,
        position: str | None = None,
        per_second: float = 100,
        expires_at: datetime | str | None = None,
        allowed_channels: Collection[str] | None = None,
        actor: str | None = None,
        reason: str | None = None,
        as_tenant: bool = False,
        progress: Callable[[int], None] | None = None,
        **filters: Unpack[Filters],
    ) -> BulkResult:
        """Retry the deliveries that match `filters`, by default the failed ones, at the rate `per_second`.

        With a preview's `position`, retry only what it counted, and each only once however often this is called.
        With `allowed_channels`, refuse the deliveries of any other channel. A mistyped `channel` or `tenant` raises
        InvalidInput with its near match, unless `as_tenant` marks the call as a tenant's own.
        """
        options, rate = RetryOptions.parse({"expires_at": expires_at}), RetryRate.parse({"per_second": per_second})
        command = RetryCommand(self._store, self._policies, options, parse_audit_info(actor, reason))
        bulk = self._create_bulk_command(filters, position, progress, as_tenant)
        return bulk.build_preview() if preview else bulk.retry_all(command, rate, allowed_channels)

    def cancel_all(
        self,
        /,
        *,
        preview: bool = False,
        position: str | None = None,
        actor: str | None = None,
        reason: str | None = None,
        as_tenant: bool = False,
        progress: Callable[[int], None] | None = None,
        **filters: Unpack[Filters],
    ) -> BulkResult:
        """Cancel the deliveries that match `filters`, by default the failed ones. `position` is as for `retry_all`."""
        audit_info = parse_audit_info(actor, reason)
        bulk = self._create_bulk_command(filters, position, progress, as_tenant)
        return bulk.build_preview() if preview else bulk.cancel_all(audit_info)

    # Suppressions and pauses

    def suppress(
        self,
        to: str,
        *,
        tenant: str | None = None,
        all_tenants: bool | None = None,
        category: str | None = None,
        medium: Medium | None = None,
        channel: str | None = None,
        source: str = MANUAL,
        as_tenant: bool = False,
        actor: str | None = None,
        reason: str | None = None,
    ) -> Literal["suppressed", "already-suppressed"]:
        """Stop sending to `to`. Each of `tenant`, `category`, and `medium` or `channel` narrows the scope.

        `all_tenants=False` covers only messages with no tenant. `as_tenant` marks the entry as the tenant's own.
        """
        scope = {
            "tenant": tenant,
            "all_tenants": all_tenants,
            "category": category,
            "medium": medium,
            "channel": channel,
        }
        request = SuppressRequest.parse({"to": to, "source": source, "as_tenant": as_tenant, **scope})
        return self._suppression_list.add_suppression(request, parse_audit_info(actor, reason))

    def unsuppress(
        self,
        to: str,
        *,
        tenant: str | None = None,
        all_tenants: bool | None = None,
        category: str | None = None,
        medium: Medium | None = None,
        channel: str | None = None,
        source: str | None = None,
        cursor: int | None = None,
        as_tenant: bool = False,
        actor: str | None = None,
        reason: str | None = None,
    ) -> LiftResult:
        """Lift the suppressions with exactly this `tenant` and `category`, or the listed one that has `cursor`.

        `medium`, `channel` and `source` narrow the selection. `as_tenant` keeps those that the operator added.
        """
        scope = {
            "tenant": tenant,
            "all_tenants": all_tenants,
            "category": category,
            "medium": medium,
            "channel": channel,
        }
        request = LiftRequest.parse({"to": to, "source": source, "cursor": cursor, "as_tenant": as_tenant, **scope})
        return self._suppression_list.lift_suppressions(request, parse_audit_info(actor, reason))

    def suppressions(
        self, to: str | None = None, *, tenant: str | None = None, after: int | None = None, limit: int | None = None
    ) -> Iterator[Suppression]:
        """Stream the active suppressions, newest first. `after` is the last `cursor` of the previous page."""
        query = SearchQuery.parse({"to": to, "tenant": tenant, "after": after, "limit": limit})
        return self._suppression_list.search_suppressions(query)

    def pause(
        self, channel: str, *, actor: str | None = None, reason: str | None = None
    ) -> Literal["paused", "already-paused"]:
        """Hold the deliveries of `channel` on all workers. "*" holds those of every channel."""
        require_known_channel(self._store, self._policies, self._view_runner, channel)
        return pause_channel(self._store, channel, parse_audit_info(actor, reason))

    def resume(self, channel: str, *, actor: str | None = None, reason: str | None = None) -> ResumeResult:
        """End the pause of `channel`. It and "*" are independent: "still-paused" means that the other remains."""
        require_known_channel(self._store, self._policies, self._view_runner, channel)
        return resume_channel(self._store, channel, parse_audit_info(actor, reason), self._view_runner)

    def holds(self, *, tenant: str | None = None, masked: bool = False) -> builtins.list[Hold]:
        """Return the pauses, open circuit breakers and missing workers that block deliveries, or those of `tenant`.

        `masked` omits reasons, and the name and tenant of each destination.
        """
        query = HoldsQuery.parse({"tenant": tenant, "masked": masked})
        self._view_runner.advance_to_head()
        return list_holds(self._store, query, self._policies)

    # Receipts

    def receipt(self, receipt: ReceiptLike | None = None, /, **fields: Unpack[ReceiptFields]) -> ReceiptResult:
        """Record `receipt`, or the one that `fields` describe. It may be early, late, a duplicate or unmatched."""
        if receipt is not None and fields:
            raise InvalidInput("pass a receipt or its fields, not both.")
        return self.receipts([fields if receipt is None else receipt])[0]

    def receipts(self, receipts: Iterable[ReceiptLike]) -> builtins.list[ReceiptResult]:
        """Record `receipts` in batches. A malformed one is stored as "unreadable", or raises if it is the only one."""
        return record_raw_receipts(self._store, self._policies, self._view_runner, self._normalizer, receipts)

    def unmatched_receipts(self, after: int = 0) -> Iterator[UnmatchedReceipt]:
        """Stream the unmatched and unreadable receipts whose `position` exceeds `after`, oldest first."""
        after = SearchQuery.parse({"after": after}).after or 0
        self._view_runner.advance_to_head()
        return iter_unmatched_receipts(self._store, after)

    def unsubscribe(self, token: str) -> None:
        """Record the opt-out that `token`, from a message's `unsubscribe_url`, authorizes."""
        unsubscribe_recipient(self._store, token)

    def bounces(self, source: PathName | Iterable[PathName] | BinaryIO) -> builtins.list[RecordedBounce]:
        """Record the DSN and ARF reports in mail files, directories, Maildirs or a stream. This is idempotent."""
        return list(self.record_bounces(read_bounces(source)))

    def record_bounces(self, reports: Iterable[BounceReport]) -> Iterator[RecordedBounce]:
        """Record `reports` from `read_bounces`, one batch at a time as the result is iterated."""
        return record_bounce_reports(self._store, self._policies, self._view_runner, reports)

    # Monitoring

    def stats(
        self,
        *,
        window: timedelta | str | None = None,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        step: timedelta | str | None = None,
        channel: str | None = None,
        tenant: str | None = None,
    ) -> Stats:
        """Return statistics for a period of whole minutes, by default the last day. `step` is the series' interval."""
        query = StatsQuery.parse(
            {"window": window, "since": since, "until": until, "step": step, "channel": channel, "tenant": tenant}
        )
        self._view_runner.advance_to_head()
        return compute_stats(self._store, query)

    def alerts(self) -> builtins.list[Alert]:
        """Return the alerts whose conditions are met now. Only workers record and send alerts."""
        self._view_runner.advance_to_head()
        return evaluate_alerts(self._store, self._alerting.thresholds)

    def doctor(self) -> Diagnosis:
        """Check the alerts, views, workers, inbox and database. `ok` is False if any finding is a problem."""
        alerting = self._alerting
        return run_diagnostics(self._store, self._view_runner, alerting.thresholds, alerting.find_settings_error())

    # Auditing

    def checkpoint(self, key: PathLike | None = None) -> SignedCheckpoint:
        """Sign the current log with the key file `key`, or the configured one. Store the result outside the ledger."""
        return self._auditor.sign_checkpoint(key)

    def latest_checkpoint(self) -> SignedCheckpoint | None:
        return self._auditor.get_latest_checkpoint()

    def verify(
        self,
        checkpoint: SignedCheckpoint | PathLike | None = None,
        *,
        public_key: PathLike | None = None,
        progress: ProgressCallback | None = None,
    ) -> Verification:
        """Check the log, content, Merkle tree, views and schedule, and that the log extends `checkpoint`.

        `checkpoint` and `public_key` may each be the text itself or a file path.
        """
        return self._auditor.verify_ledger(create_built_in_views(), checkpoint, public_key, progress)

    def prove(
        self,
        id: str,
        *,
        tenant: str | None = None,
        content: bool = False,
        key: PathLike | None = None,
        sign: bool = True,
    ) -> Proof:
        """Return a proof that a notification's events are in the log. `content` includes its addresses and text.

        If no checkpoint covers them, sign one, or raise NotCheckpointed if `sign` is False.
        """
        return self._auditor.build_proof(self._find_deliveries(id, tenant), key, content, sign)

    def export(
        self, to: PathLike | IO[str], *, format: ExportFormat | None = None, **selection: Unpack[ExportFilters]
    ) -> Totals:
        """Write one row for each delivery, oldest first. `format` defaults to JSONL for a .jsonl path, or else CSV."""
        format = resolve_export_format(to, format)
        deliveries = select_deliveries(self._store, self._view_runner, selection)
        if not isinstance(to, str | os.PathLike):
            return write_export(deliveries, to, format)
        with open_output_file(self, to) as file:
            return write_export(deliveries, file, format)

    def totals(self, **selection: Unpack[ExportFilters]) -> Totals:
        """Return the totals that `export` would, and write nothing."""
        return compute_totals(select_deliveries(self._store, self._view_runner, selection))

    # Privacy

    def erase(
        self,
        to: str | Iterable[str],
        *,
        tenant: str | None = None,
        mentions: bool = False,
        preview: bool = False,
        position: int | None = None,
        as_tenant: bool = False,
        actor: str | None = None,
        reason: str | None = None,
    ) -> Erasure:
        """Permanently remove a person's addresses, messages and provider messages, and cancel their open deliveries.

        Their suppressions stay active. With `mentions`, scan all content, and also erase any delivery that names
        them. `reason` is returned in the result but not stored, because it could name them. With a preview's
        `position`, data that was recorded after it is counted and left in place. `as_tenant` is as for `retry_all`.
        """
        subject, audit_info = parse_data_subject(self._normalizer, to, tenant), parse_audit_info(actor, reason)
        return erase_data_subject(
            self._store,
            self._policies,
            self._view_runner,
            subject,
            audit_info,
            mentions=mentions,
            preview=preview,
            position=position,
            validates_tenant=not as_tenant,
        )

    def person(self, to: str | Iterable[str], *, tenant: str | None = None) -> Iterator[PersonRecord]:
        """Stream everything stored about a person: deliveries, messages, suppressions and unmatched receipts."""
        subject = parse_data_subject(self._normalizer, to, tenant)
        self._view_runner.advance_to_head()
        return iter_subject_records(self._store, subject)

    # Custom projections

    def register(self, projection: type[Projection[Any]] | Projection[Any]) -> None:
        """Add `projection` to `rebuild`, and to the workers that this Ledger starts after the call."""
        self._projections.register_projection(projection)

    def rows[R](self, projection: type[Projection[R]], *, catch_up: bool = True) -> Iterator[tuple[str, R]]:
        """Stream the keys and rows of `projection` in key order, registering it if needed.

        Unless `catch_up` is False, first advance it to the head of the log, and raise ProjectionHalted if that fails.
        """
        return self._projections.prepare_runner(projection, catch_up).iter_rows()

    def row[R](self, projection: type[Projection[R]], key: str, *, catch_up: bool = True) -> R | None:
        """Return the row of `projection` for `key`, or None. `catch_up` is as for `rows`."""
        return self._projections.prepare_runner(projection, catch_up).get_row(key)

    # Rebuilding and copying

    def rebuild(self, view: str | None = None, *, progress: ProgressCallback | None = None) -> Rebuilt:
        """Replay the log into one view or projection, or into all of them, the schedule and the Merkle tree.

        This is safe under traffic, sends nothing, and resumes after an interruption. If a projection halts, everything
        else is still rebuilt, and its error is raised at the end.
        """
        lease_ms = to_ms(self.config.worker.lease)
        return rebuild_ledger(self._store, self._view_runner, lambda: self._projections, view, lease_ms, progress)

    def copy(
        self,
        target: PathLike,
        *,
        move: bool = False,
        actor: str | None = None,
        progress: ProgressCallback | None = None,
    ) -> Copied:
        """Copy the ledger to `target`, a new SQLite file or an empty PostgreSQL database. The copy starts paused.

        Its open work is marked as possibly sent from here, unless `move` stops this ledger from sending permanently.
        """
        audit_info = parse_audit_info(actor, None)
        with closing(connect_database(target, self._store.database.clock, create=True)) as database:
            return copy_ledger(self._store, database, audit_info, progress, move=move)

    def mark_restored(self, *, actor: str | None = None) -> Restored:
        """Pause a ledger that another tool restored, and mark its open work as possibly sent by the original."""
        return mark_restored(self._store, parse_audit_info(actor, None).actor)

    # Access to the HTTP service

    def create_key(
        self,
        name: str,
        scopes: Iterable[str],
        *,
        tenant: str | None = None,
        channels: Iterable[str] | None = None,
        expires_in: timedelta | str | None = None,
    ) -> str:
        """Return a new API key, which cannot be retrieved later. `name` is the actor of everything that it does.

        A key with a `tenant` sends and retries only on its `channels`.
        """
        return get_credentials(self).create_key(name, scopes, tenant, expires_in, channels)

    def grant_channels(self, name: str, channels: Iterable[str]) -> tuple[str, ...]:
        """Let the tenant's key `name` and its sessions also use `channels`. Return all of its channels."""
        return get_credentials(self).grant_channels(name, channels)

    def revoke_channels(self, name: str, channels: Iterable[str]) -> tuple[str, ...]:
        """Stop the tenant's key `name` and its sessions from using `channels`. Return the channels that remain."""
        return get_credentials(self).revoke_channels(name, channels)

    def api_keys(self) -> builtins.list[Principal]:
        """Return the keys, sign-in links and sessions, oldest first, including expired and revoked ones."""
        return get_credentials(self).list_principals()

    def revoke_key(self, name: str) -> Literal["revoked", "already-revoked"]:
        """Revoke the key, links and sessions named `name`. Running servers reject them within a second."""
        return "revoked" if get_credentials(self).revoke_credentials(name) else "already-revoked"

    def authenticate(self, key: str) -> Principal | None:
        """Return the principal of an API key, or None if the key is unknown, expired or revoked."""
        return get_credentials(self).authenticate_key(key)

    def sign_in_token(
        self,
        name: str = "console",
        scopes: Iterable[str] = ("admin",),
        *,
        tenant: str | None = None,
        channels: Iterable[str] | None = None,
    ) -> str:
        """Return the token of a sign-in link to the console, which is valid once and for 15 minutes."""
        return get_credentials(self).create_link_token(name, scopes, tenant, channels)

    # Argument parsing

    def _parse_send_arguments(self, notification: NotificationLike | None, fields: NotificationFields) -> Intent:
        if notification is not None and fields:
            raise InvalidInput("pass a notification or its fields, not both.")
        return self._prepare_intent(fields if notification is None else notification)

    def _prepare_intent(self, raw_notification: NotificationLike) -> Intent:
        notification = attach_current_trace(Notification.parse(raw_notification))
        return prepare_intent(notification, route_notification(notification, self._policies), self._store.id_factory)

    def _find_deliveries(
        self, id: str, tenant: str | None, max_position: int = MAX_POSITION
    ) -> builtins.list[Delivery]:
        return find_deliveries(self._store, self._policies, lambda: self._view_runner, id, tenant, max_position)

    def _create_bulk_command(
        self, filters: Filters, position: str | None, progress: Callable[[int], None] | None, as_tenant: bool
    ) -> BulkCommand:
        query = SearchQuery.parse({**filters, "status": filters.get("status") or "failed"})
        if not as_tenant:
            reject_mistyped_filters(self._store, self._policies, self._view_runner, query)
        return BulkCommand(self._store, self._view_runner, self._normalizer.expand_query(query), position, progress)

    def _validate_grant(self, channel: str) -> None:
        # A process with no channels, such as the CLI beside a program that defines them in code, can't tell a typo.
        if self._policies:
            require_known_channel(self._store, self._policies, self._view_runner, channel)

    # Components. They are created on first use, so that a CLI command imports only those that it needs.

    @cached_property
    def _view_runner(self) -> ViewRunner:
        return self._set_default("_view_runner", ViewRunner(self._store, create_built_in_views()))

    @cached_property
    def _group_commit(self) -> ThreadGroupCommit:
        return self._set_default("_group_commit", ThreadGroupCommit(self._store))

    @cached_property
    def _own_dispatcher(self) -> Dispatcher:
        return self._set_default("_own_dispatcher", self._create_dispatcher())

    @cached_property
    def _own_sender(self) -> OwnSender:
        return self._set_default("_own_sender", OwnSender(self._own_dispatcher, self._view_runner, self.channels))

    @cached_property
    def _projections(self) -> ProjectionRegistry:
        registry = ProjectionRegistry(self._store, list_built_in_names(self._view_runner), self.config.projections)
        return self._set_default("_projections", registry)

    def _set_default[T](self, name: str, component: T) -> T:
        """Cache `component` unless another thread already cached one. `cached_property` alone would overwrite it."""
        cached: T = vars(self).setdefault(name, component)
        return cached

    @property
    def _normalizer(self) -> AddressNormalizer:
        return AddressNormalizer(self._store, self._view_runner, self.channels)

    @property
    def _suppression_list(self) -> SuppressionList:
        return SuppressionList(self._store, self._policies, self._view_runner, self._normalizer)

    @property
    def _auditor(self) -> Auditor:
        return Auditor(self._store, self.config.checkpoints)

    @property
    def _alerting(self) -> Alerting:
        return Alerting(self._store, self.channels, self._policies, self._view_runner, self.config.alerts)

    def _create_dispatcher(self) -> Dispatcher:
        return Dispatcher(self._store, self._policies, to_ms(self.config.worker.lease), self.config.public_url)

    def _build_maintenance_tasks(self) -> builtins.list[MaintenanceTask]:
        store, view_runner, tuning = self._store, self._view_runner, WorkerTuning()
        tasks = iter_maintenance_tasks(
            store, self.config, self.channels, self._policies, view_runner, self._projections, tuning
        )
        return list(tasks)

    def _create_worker(self, stop: threading.Event | None = None) -> Worker:
        # A channel that does not implement `send` is served by the application's own sender.
        channels = {name: channel for name, channel in self.channels.items() if channel.sends}
        dispatcher, tasks = self._create_dispatcher(), self._build_maintenance_tasks()
        return Worker(dispatcher, channels, self._view_runner, tasks, WorkerTuning(), stop)


# For the HTTP service and the command line, which must not use a Ledger's private attributes. Not public API.


def create_worker(ledger: Ledger) -> Worker:
    return ledger._create_worker()


def get_log_head(ledger: Ledger) -> int:
    """Return the position of the last event in the log, or 0 if the log is empty."""
    return ledger._store.recorder.get_head_position()


def list_served_channels(ledger: Ledger) -> set[str]:
    """Return the channels that a running worker or sender serves."""
    return ledger._store.worker_registry.list_channels_served_since(ledger._store.database.get_time_ms())


def get_credentials(ledger: Ledger) -> Credentials:
    return Credentials(ledger._store.database, ledger._validate_grant)


def derive_secret_key(ledger: Ledger, label: str) -> bytes:
    """Return a key that depends only on `label` and the ledger's secret."""
    return ledger._store.id_factory.compute_digest(label)


def open_output_file(ledger: Ledger, path: PathLike) -> AbstractContextManager[IO[str]]:
    """Open `path` for an atomic write. Raise InvalidInput if it is the ledger's database or signing key."""
    signing_key_path = Path(ledger.config.checkpoints.key).resolve()
    return open_unless_protected(path, [*ledger._store.database.list_files(), signing_key_path])


def _resolve_lazy_imports() -> None:
    """Finish this module's lazy imports, waiting for those in progress on other threads.

    A child that is forked during an import inherits that module's lock, and deadlocks on it.
    """
    for name, value in list(globals().items()):
        if isinstance(value, LazyImportType):
            globals()[name] = value.resolve()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_resolve_lazy_imports)
