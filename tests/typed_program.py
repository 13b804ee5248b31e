"""A user's program for mypy. Each `type: ignore` marks a type error, so strict mypy fails if it is not detected."""

import sqlite3
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import assert_type

from pydantic import SecretStr

import sendbook
from sendbook import (
    AsyncLedger,
    Attachment,
    Channel,
    Claim,
    DeliveryStatus,
    Ledger,
    Message,
    Notification,
    Outcome,
    Projection,
    Promises,
    Recorded,
    Retry,
    Sent,
    Target,
)
from sendbook.channels import FunctionChannel, Webhook
from sendbook.events import Acknowledged
from sendbook.testing import FakeClock


def send_page(message: Message) -> Outcome:
    return Outcome.accepted(message.handoff_key)


class Pager(Channel):
    token: SecretStr

    @property
    def promises(self) -> Promises:
        return Promises(deduplicates_for_ms=60_000)

    async def send(self, message: Message) -> Outcome:
        return Outcome.transient("busy", retry_after=self.timeout.total_seconds())


@dataclass
class Count:
    sent: int = 0


class ByChannel(Projection[Count]):
    name = "by_channel"
    row = Count
    follows = (Acknowledged,)

    def key(self, recorded: Recorded) -> str:
        return recorded.intent.channel

    def apply(self, row: Count, recorded: Recorded) -> None:
        row.sent += 1


def open_ledger() -> Ledger:
    return Ledger(
        "sendbook.db",
        {"worker": {"lease": "10s"}},
        channels={
            "function": send_page,
            "wrapped": FunctionChannel(function=send_page, deduplicates_for="24h"),
            "pager": Pager(token="secret", timeout=timedelta(seconds=5)),
            "hook": Webhook(url="https://example.com", rate_limit="100/s", retry=Retry(max_attempts=3, base="1s")),
        },
        clock=FakeClock(),
    )


def check_sync_types(ledger: Ledger, connection: sqlite3.Connection) -> None:
    assert_type(ledger.send(key="a", channel="hook", data={"order": 1}, send_at=datetime.now(UTC)), Sent)
    ledger.send(key="b", targets=[Target(channel="hook"), {"channel": "pager"}], body="b", connection=connection)
    ledger.send(Notification(key="c", channel="hook", attachments=(Attachment(filename="a.txt", content=b"a"),)))
    assert_type(ledger.send_many([{"key": "d", "channel": "hook", "body": "d"}]).recorded, int)
    assert_type(ledger.work(drain=True).attempts, int)
    assert_type(ledger.status("a").status == "sent-to-provider", bool)
    assert_type(ledger.list(status="failed", since="2027-01-31T09:00:00Z"), Iterator[DeliveryStatus])
    assert_type(ledger.history("a")[0].at, datetime)
    assert_type(ledger.claim("pager"), list[Claim])
    assert_type(ledger.rows(ByChannel), Iterator[tuple[str, Count]])
    assert_type(ledger.retry_all(channel="hook", preview=True).matched, int)
    ledger.receipt(id="a", kind="delivered")


async def check_async_types() -> None:
    async with AsyncLedger("sendbook.db", channels={"function": send_page}) as ledger:
        assert_type(await ledger.send(key="a", channel="function", body="a"), Sent)
        assert_type(await ledger.status("a"), DeliveryStatus)
        assert_type(ledger.list(status="failed"), AsyncIterator[DeliveryStatus])
        assert_type(await ledger.row(ByChannel, "hook"), Count | None)
        assert_type(ledger.rows(ByChannel), AsyncIterator[tuple[str, Count]])


async def check_type_errors(ledger: Ledger, async_ledger: AsyncLedger, claim: Claim) -> None:
    sendbook.Legder()  # type: ignore[attr-defined]
    sendbook.channels.Webhok()  # type: ignore[attr-defined]
    Ledger(channels={"pager": "not-a-channel"})  # type: ignore[dict-item]
    AsyncLedger(chanels={})  # type: ignore[call-arg]
    Notification(channel="hook")  # type: ignore[call-arg]
    ledger.send(key="a", chanel="hook")  # type: ignore[call-arg]
    ledger.send(key=1042, channel="hook")  # type: ignore[arg-type]
    ledger.status(ledger.send(key="a"))  # type: ignore[arg-type]
    ledger.list(state="failed")  # type: ignore[call-arg]
    ledger.cancel_all(chanel="hook")  # type: ignore[call-arg]
    ledger.receipt(id="a", knid="delivered")  # type: ignore[call-arg]
    ledger.report(claim, "accepted")  # type: ignore[arg-type]
    await async_ledger.send(key="a", chanel="hook")  # type: ignore[call-arg]
    await async_ledger.status(1042)  # type: ignore[arg-type]
    async_ledger.cancel("a")  # type: ignore[unused-coroutine]


class ChannelWithSyncSend(Channel):
    def send(self, message: Message) -> Outcome:  # type: ignore[override]
        return Outcome.accepted()


class ProjectionWithWrongRowType(ByChannel):
    def apply(self, row: int, recorded: Recorded) -> None:  # type: ignore[override]
        print(row)
