"""A tenant's key sends and retries only on the channels that are granted to it."""

import json
import logging

import pytest

import sendbook
from sendbook import InvalidInput, NotFound, Outcome
from sendbook.cli import main
from sendbook.web.console.sessions import Sessions
from tests.support.internals import get_store
from tests.support.waiting import wait_until
from tests.web.helpers import SEND_PATH, create_http_client, make_notification, parse_problem, sqlite_only

WRONG_CHANNEL = (403, "wrong-channel")
ADDRESS = "ana@example.test"


@pytest.fixture
def ledger(open_ledger, provider):
    return open_ledger(channels={name: provider.make_channel() for name in ("email", "sms", "globex-hooks")})


@pytest.fixture
def client(make_client):
    return make_client("admin", tenant="acme", channels=["email"], name="acme-app")


def make_multi_target(key, channel, **fields):
    targets = [{"channel": "email", "to": ADDRESS}, {"channel": channel, "to": ADDRESS}]
    return {"key": key, "targets": targets, "body": "Hello", **fields}


def create_dead_letters(ledger, provider, *channels):
    provider.default = Outcome.content_rejected("400")
    ledger.send_many(make_notification(channel, channel=channel, tenant="acme") for channel in channels)
    ledger.work(drain=True)


@sqlite_only
@pytest.mark.parametrize(
    "build_body",
    [
        lambda channel: make_notification("k", channel=channel),
        lambda channel: make_notification("k", channel=channel, to="https://acme.example.test/hook"),
        lambda channel: make_notification("k", channel=channel, body="x" * 300_000),
        lambda channel: make_multi_target("k", channel),
        lambda channel: make_multi_target("k", channel, fallback=True),
        lambda channel: [make_notification("k", channel=channel)],
    ],
    ids=["single", "own-url", "large", "targets", "fallback", "batch"],
)
def test_ungranted_and_unknown_channel_get_same_refusal(ledger, client, build_body):
    responses = {name: client.post(SEND_PATH, json=build_body(name)) for name in ("globex-hooks", "globex-hook")}
    [(status, text)] = {(response.status_code, response.text.replace(name, "")) for name, response in responses.items()}
    assert status in (403, 422) and '"code":"wrong-channel"' in text
    assert "sendbook keys grant acme-app --channel" in text and "sms" not in text
    assert list(ledger.events()) == []


def test_batch_records_granted_rows_and_reports_each_refusal_at_its_index(ledger, client):
    rows = [
        make_notification("a", channel="sms"),
        make_notification("b"),
        "not an object",
        make_notification("b", body="Other content."),
        make_notification("c"),
    ]
    response = client.post(SEND_PATH, json=rows)
    codes = [result.get("code") for result in response.json()["results"]]
    assert codes == ["wrong-channel", None, "invalid-input", "conflict", None]
    assert response.json()["detail"].startswith('row 1: channel "sms" is not granted')
    assert [delivery.key for delivery in ledger.list()] == ["b", "c"]


@sqlite_only
def test_channel_filter_gets_same_refusal_for_ungranted_and_unknown_name(client):
    for path in ("/v1/deliveries", "/v1/dead-letters", "/v1/stats"):
        for channel in ("sms", "smss", "other-000000000000"):
            assert parse_problem(client.get(path, params={"channel": channel})) == WRONG_CHANNEL


@sqlite_only
def test_history_shows_alias_only_where_it_names_the_channel(open_ledger, provider, start_server):
    ledger = open_ledger(channels={name: provider.make_channel() for name in ("email", "provider")})
    ledger.send_many(make_notification(key, channel="provider", tenant="acme") for key in ("sent", "held"))
    ledger.report(ledger.claim("provider")[0], Outcome.accepted())
    ledger.pause("provider")
    client = start_server(ledger)("read", tenant="acme", channels=["email"])
    alias = client.get("/v1/deliveries/sent").json()["channel"]
    sent_text, held_text = (client.get(f"/v1/deliveries/{key}/history").text for key in ("sent", "held"))
    assert f"Queued for {alias}." in sent_text and "the provider accepted" in sent_text
    assert f"Held: {alias} is paused." in held_text and "provider" not in held_text


@sqlite_only
@pytest.mark.parametrize("outcome", [Outcome.opted_out("21610"), Outcome.invalid_address("550")])
def test_failure_and_suppression_on_ungranted_channel_do_not_name_it(ledger, provider, client, outcome):
    provider.default = outcome
    id = ledger.send(make_notification("k", channel="globex-hooks", tenant="acme")).id
    ledger.work(drain=True)
    ledger.receipt(kind="opted-out", id=id, channel="globex-hooks")
    ledger.receipt(kind="opted-out", to=ADDRESS, tenant="acme", channel="globex-hooks")
    for path in ("events", "suppressions", "holds", "stats", "dead-letters", "deliveries", f"deliveries/{id}/history"):
        assert "globex" not in client.get(f"/v1/{path}").raise_for_status().text, path
    assert "globex" not in client.get("/metrics").raise_for_status().text


def test_bulk_request_at_preview_position_is_bounded_and_idempotent(ledger, provider, make_client):
    client = make_client("retry", tenant="acme", channels=["email", "sms"])
    create_dead_letters(ledger, provider, "email")
    body = {"position": client.post("/v1/bulk/retry", json={"preview": True}).json()["position"]}
    create_dead_letters(ledger, provider, "sms")
    results = [client.post("/v1/bulk/retry", json=body).json()["results"] for _ in range(2)]
    assert (results, ledger.status("sms").status) == ([{"retrying": 1}, {"already-retried": 1}], "failed")


def test_retry_is_refused_on_ungranted_channel_and_cancel_is_not(ledger, provider, client):
    create_dead_letters(ledger, provider, "email", "sms")
    for body in ({}, {"to": "https://acme.example.test/hook"}, {"new_copy": True}):
        assert parse_problem(client.post("/v1/deliveries/sms/retry", json=body)) == WRONG_CHANNEL
    assert client.post("/v1/bulk/retry", json={}).json()["results"] == {"retrying": 1, "refused": 1}
    assert [delivery.status for delivery in ledger.list()] == ["queued", "failed"]
    assert client.post("/v1/deliveries/sms/cancel").json() == {"result": "stopped"}


@sqlite_only
def test_granted_channel_that_server_lacks_gets_error_that_lists_no_channels(
    ledger, provider, open_ledger, start_server
):
    create_dead_letters(ledger, provider, "sms")
    make_client = start_server(open_ledger(channels={"globex-hooks": provider.make_channel()}))
    client = make_client("admin", tenant="acme", channels=["sms"])
    for path, body in [
        (SEND_PATH, make_notification("k", channel="sms")),
        ("/v1/deliveries/sms/retry", {"to": "+1555"}),
    ]:
        response = client.post(path, json=body)
        assert parse_problem(response) == (422, "invalid-input") and "globex" not in response.text


def test_grant_and_revocation_reach_running_server_and_sessions(ledger, make_client):
    key = ledger.create_key("acme-app", ["send", "read"], tenant="acme", channels=["email"])
    sessions = Sessions(ledger)
    session = sessions.create_from_key(key)
    other_session = sessions.create_from_link(ledger.sign_in_token("acme-app", tenant="globex", channels=["email"]))
    notification = make_notification("k", channel="sms")
    with create_http_client(make_client().base_url, key) as client:
        assert parse_problem(client.post(SEND_PATH, json=notification)) == WRONG_CHANNEL
        assert ledger.grant_channels("acme-app", ["sms"]) == ("email", "sms")
        wait_until(lambda: client.post(SEND_PATH, json=notification).is_success)
        assert [sessions.get_principal(s.id).channels for s in (session, other_session)] == [
            ("email", "sms"),
            ("email",),
        ]
        assert ledger.revoke_channels("acme-app", ["sms"]) == sessions.get_principal(session.id).channels == ("email",)
        wait_until(lambda: client.post(SEND_PATH, json=notification).status_code == 403)


@sqlite_only
def test_invalid_grant_is_refused_with_remedy(ledger):
    ledger.create_key("ops", ["admin"])
    ledger.create_key("acme-app", ["send"], tenant="acme", channels=["email"])
    for command, error_type, message in [
        (lambda: ledger.create_key("a", ["send"], tenant="acme"), InvalidInput, "channels: is required"),
        (lambda: ledger.create_key("a", ["send"], channels=["sms"]), InvalidInput, "channels: needs a tenant"),
        (lambda: ledger.create_key("a", ["send"], tenant="acme", channels="sms"), InvalidInput, "must be a list"),
        (lambda: ledger.grant_channels("acme-app", ["emial"]), InvalidInput, 'Did you mean "email"'),
        (lambda: ledger.revoke_channels("acme-app", ["emial"]), InvalidInput, 'Did you mean "email"'),
        (lambda: ledger.grant_channels("acme-app", ["*"]), InvalidInput, "channels.0"),
        (lambda: ledger.grant_channels("acme-app", []), InvalidInput, "at least one"),
        (lambda: ledger.grant_channels("ops", ["sms"]), InvalidInput, "has no tenant"),
        (lambda: ledger.grant_channels("acme-ap", ["sms"]), NotFound, 'Did you mean "acme-app"'),
    ]:
        with pytest.raises(error_type, match=message):
            command()
    assert {key.name: key.channels for key in ledger.api_keys()} == {"ops": None, "acme-app": ("email",)}


def test_key_from_format_1_is_reported_and_refused_until_it_has_a_grant(ledger, db, make_client, capsys, caplog):
    ledger.create_key("ops", ["admin"])
    key = ledger.create_key("acme app", ["send"], tenant="acme", channels=["email"])
    # The migration adds the column, and leaves it NULL.
    get_store(ledger).database.execute_write("UPDATE sendbook_keys SET channels = NULL")
    remedy = "sendbook keys grant 'acme app' --channel"
    with caplog.at_level(logging.WARNING):
        sendbook.migrate(db)
    assert main(["migrate", "--db", db]) == 0
    assert remedy in caplog.text and remedy in capsys.readouterr().out
    assert remedy in ledger.doctor().model_dump_json()
    with create_http_client(make_client().base_url, key) as client:
        response = client.post(SEND_PATH, json=make_notification("k"))
        assert parse_problem(response) == WRONG_CHANNEL and remedy in response.json()["detail"]
        assert main(["keys", "grant", "acme app", "--channel", "email,sms", "--db", db]) == 0
        assert main(["keys", "revoke", "acme app", "--channel", "sms", "--db", db]) == 0
        assert capsys.readouterr().out == "acme app may use: email, sms.\nacme app may use: email.\n"
        wait_until(lambda: client.post(SEND_PATH, json=make_notification("k")).status_code == 201)
    assert main(["migrate", "--json", "--db", db]) == 0
    assert json.loads(capsys.readouterr().out)["keys_without_channels"] == []
    assert "keys grant" not in ledger.doctor().model_dump_json()
