"""Queries with `as_of`, and the event feed."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import islice

import pytest

from sendbook import AsyncLedger, InvalidInput, NotFound, Outcome
from tests.audit.helpers import deliver_all, enqueue_emails, send_email, sqlite_only
from tests.support.cli import start_command, wait_for_command


def test_as_of_returns_status_and_history_at_that_time(ledger, provider, clock):
    provider.script_outcomes("ann", Outcome.transient("503"), Outcome.invalid_address("550"), Outcome.accepted("p-1"))
    drain, snapshots = lambda: ledger.work(drain=True), {}
    for step in (
        lambda: send_email(ledger, "ann"),
        lambda: ledger.pause("email"),
        lambda: ledger.resume("email"),
        drain,
        lambda: send_email(ledger, "ann"),
        drain,
        lambda: ledger.retry("ann", to="anne@example.com"),
        drain,
        lambda: ledger.receipt(kind="delivered", provider_id="p-1", occurred_at="2027-01-01T09:00:00Z"),
    ):
        step()
        snapshots[clock.now] = ledger.status("ann"), ledger.history("ann")
        clock.advance("1m")
    assert len({status.status for status, _ in snapshots.values()}) == 5
    for as_of, expected in snapshots.items():
        assert (ledger.status("ann", as_of=as_of), ledger.history("ann", as_of=as_of.isoformat())) == expected


@sqlite_only
def test_as_of_before_intent_raises_not_found(ledger, clock):
    send_email(ledger, "ann")
    assert ledger.status("ann", as_of=clock.now).status == "queued"
    with pytest.raises(NotFound, match="then had"):
        ledger.status("ann", as_of=clock.now - timedelta(milliseconds=1))
    with pytest.raises(InvalidInput, match="as_of: needs a time zone"):
        ledger.history("ann", as_of="2027-01-01T09:00:00")


@sqlite_only
def test_as_of_does_not_restore_erased_content(ledger, clock):
    id, as_of = send_email(ledger, "ann").id, clock.now
    clock.advance("1m")
    ledger.erase("ann@example.com")
    status = ledger.status(id, as_of=as_of)
    assert (status.status, status.to, status.key) == ("queued", None, None)
    assert "ann" not in str(ledger.history(id, as_of=as_of))


@sqlite_only
def test_status_and_history_commands_accept_as_of(populated_ledger, run_cli):
    options = "--json --as-of 2027-01-01T09:00:00Z"
    assert run_cli(f"status ann {options}").json["status"] == "sent-to-provider"
    assert run_cli("status ann --json").json["status"] == "delivered"
    assert run_cli(f"history ann {options}").lines == run_cli("history ann --json").lines[:-1]


def test_feed_resumes_from_any_position(populated_ledger):
    events = list(populated_ledger.events())
    assert [event.position for event in events] == list(range(1, len(events) + 1))
    for after in (1, 7, len(events), len(events) + 5):
        assert list(populated_ledger.events(after)) == events[after:]
    with pytest.raises(InvalidInput, match="after"):
        populated_ledger.events(-1)


def test_follower_receives_every_event_from_concurrent_writers(ledger):
    stop = threading.Event()
    deadline = threading.Timer(60, stop.set)
    deadline.start()
    with ThreadPoolExecutor(4) as threads:
        writers = [threads.submit(send_email, ledger, f"key-{number}") for number in range(60)]
        events = list(islice(ledger.events(follow=True, stop=stop), 60))
    deadline.cancel()
    assert [event.position for event in events] == list(range(1, 61))
    assert {event.stream for event in events} == {writer.result().id for writer in writers}


@sqlite_only
def test_async_follower_receives_later_event(ledger):
    async def follow_events():
        events = AsyncLedger(ledger).events(follow=True)
        next_event = asyncio.ensure_future(anext(events))
        await asyncio.sleep(0)
        id = send_email(ledger, "ann").id
        assert (await asyncio.wait_for(next_event, 60)).stream == id

    asyncio.run(follow_events())


@sqlite_only
def test_events_command_follows_from_position(ledger, db):
    enqueue_emails(ledger, 2)
    follower = start_command("events", "--follow", "--after", "1", "--json", "--db", db)
    try:
        assert '"position":2' in follower.stdout.readline()
        deliver_all(ledger)
        assert '"position":3' in follower.stdout.readline()
    finally:
        follower.terminate()
        wait_for_command(follower)
