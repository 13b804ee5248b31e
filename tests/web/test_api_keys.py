import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from sendbook import InvalidInput, NotFound
from sendbook.cli import main, serve
from sendbook.web.console.sessions import Sessions
from tests.support.internals import get_store
from tests.support.waiting import wait_until
from tests.web.helpers import sqlite_only


def test_api_key_is_stored_hashed_and_is_invalid_after_expiry_or_revocation(ledger, clock):
    permanent_key = ledger.create_key("shop", ["send"], tenant="t", channels=["email"])
    expiring_key = ledger.create_key("b", ["read"], expires_in="1h")
    principal = ledger.authenticate(permanent_key)
    assert (principal.name, principal.tenant) == ("shop", "t")
    assert (principal.has_scope("send"), principal.has_scope("read")) == (True, False)
    assert permanent_key[4:] not in repr(get_store(ledger).database.fetch_rows("SELECT * FROM sendbook_keys"))
    invalid_keys = (permanent_key[:-1], principal.id, "", "sbk_\ud83d\0")
    assert [ledger.authenticate(key) for key in invalid_keys] == [None] * 4
    session = Sessions(ledger).create_from_key(permanent_key)
    clock.advance("1h")
    assert (ledger.authenticate(expiring_key), Sessions(ledger).get_principal(session.id).name) == (None, "shop")
    assert [ledger.revoke_key("shop") for _ in range(2)] == ["revoked", "already-revoked"]
    assert (ledger.authenticate(permanent_key), Sessions(ledger).get_principal(session.id)) == (None, None)
    assert ledger.authenticate(ledger.create_key("shop", ["admin"])).has_scope("operate")


@sqlite_only
def test_create_key_rejects_duplicate_name_and_invalid_scopes_or_tenant(ledger):
    ledger.create_key("shop", ["send"])
    for name, scopes, tenant in [("shop", ["read"], None), ("a", [], None), ("a", ["root"], None), ("a", ["read"], "")]:
        with pytest.raises(InvalidInput):
            ledger.create_key(name, scopes, tenant=tenant)
    with pytest.raises(NotFound, match='Did you mean "shop"'):
        ledger.revoke_key("shp")
    assert len(ledger.api_keys()) == 1


def test_sign_in_token_is_single_use_and_expires(ledger, clock):
    token, unused_token = ledger.sign_in_token(), ledger.sign_in_token()
    with ThreadPoolExecutor(4) as executor:
        [session] = filter(None, executor.map(Sessions(ledger).create_from_link, [token] * 4))
    clock.advance("15m")
    assert Sessions(ledger).create_from_link(unused_token) is None
    assert Sessions(ledger).get_principal(session.id) == session
    clock.advance("12h")
    assert Sessions(ledger).get_principal(session.id) is None


def test_running_server_rejects_key_revoked_through_another_ledger(api, open_ledger):
    assert api.get("/v1/events").status_code == 200
    open_ledger().revoke_key("ops")
    wait_until(lambda: api.get("/v1/events").status_code == 401)


def test_keys_command_creates_lists_and_revokes_keys(db, capsys, open_ledger):
    def run_keys_command(*arguments):
        return main(["keys", *arguments, "--db", db]), capsys.readouterr().out

    exit_code, key = run_keys_command(
        "create", "shop", "--scope", "send,read", "--scope", "content", "--tenant", "acme", "--channel", "email"
    )
    assert (exit_code, open_ledger(clock=None).authenticate(key.strip()).scopes) == (0, ("send", "read", "content"))
    assert run_keys_command("create", "other")[0] == 2
    assert run_keys_command("revoke", "shop") == (0, "shop: revoked.\n")
    json_output = run_keys_command("list", "--json")[1]
    assert (json.loads(json_output)["state"], key.strip() in json_output) == ("revoked", False)
    assert "acme" in run_keys_command("list")[1]
    link = run_keys_command("sign-in", "ana", "--scope", "read", "--url", "https://s.example.test/")[1].strip()
    token = link.removeprefix("https://s.example.test/console/sign-in?token=")
    assert Sessions(open_ledger(clock=None)).create_from_link(token).scopes == ("read",)


@sqlite_only
@pytest.mark.parametrize(("host", "has_link"), [("127.0.0.1", True), ("localhost", True), ("0.0.0.0", False)])
def test_serve_prints_no_sign_in_link_into_logs_of_public_server(ledger, db, capsys, monkeypatch, host, has_link):
    monkeypatch.setattr(serve, "configure_json_logging", lambda level: None)
    monkeypatch.setattr(serve, "run_server", lambda ledger, on_ready, **options: on_ready("http://server.test"))
    assert main(["serve", "--host", host, "--json", "--db", db]) == 0
    assert bool(json.loads(capsys.readouterr().out)["sign_in"]) == bool(ledger.api_keys()) == has_link
