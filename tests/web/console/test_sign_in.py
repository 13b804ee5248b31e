import sqlite3
from contextlib import closing

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from sendbook.web import create_app
from sendbook.web.console.routes import MAX_FORM_BYTES
from sendbook.web.console.sessions import Sessions
from tests.web.console.console_client import ConsoleClient


def is_signed_in(client):
    return client.get_page("/").get_text("h1") == "Overview"


def test_sign_in_link_is_single_use_and_not_consumed_by_get(ledger, make_anonymous_client):
    token = ledger.sign_in_token()
    preview_bot, first, second = (make_anonymous_client() for _ in range(3))
    preview_bot.get_page("/sign-in", token=token)
    first.submit_form(first.get_page("/sign-in", token=token), "Sign in")
    error_page = second.submit_form(second.get_page("/sign-in", token=token), "Sign in")
    assert [is_signed_in(preview_bot), is_signed_in(first), is_signed_in(second)] == [False, True, False]
    assert "used or has expired" in error_page.get_text()


def test_invalid_key_is_rejected_and_not_echoed(make_anonymous_client):
    page = make_anonymous_client().sign_in("sbk_mistyped")
    assert (page.status, page.get_text("[role=alert]")) == (403, "That key is unknown, expired or revoked.")
    assert "sbk_mistyped" not in page.source


def test_key_without_read_scope_is_rejected_with_reason(ledger, make_anonymous_client):
    client = make_anonymous_client()
    assert "read scope" in client.sign_in(ledger.create_key("shop", ["send"])).get_text()
    assert not is_signed_in(client)


def test_key_revocation_ends_session(ledger, admin):
    assert is_signed_in(admin)
    ledger.revoke_key("key-1")
    assert not is_signed_in(admin)


def test_session_expires_after_twelve_hours(admin, clock):
    clock.advance("12h")
    assert not is_signed_in(admin)


def test_sign_out_invalidates_copied_cookie(admin, make_anonymous_client):
    copied_client = make_anonymous_client()
    copied_client.http.cookies.update(admin.http.cookies)
    assert is_signed_in(copied_client)
    assert admin.submit_form(admin.get_page("/"), "Sign out").notice == "You are signed out."
    assert not is_signed_in(admin) and not is_signed_in(copied_client)


def test_session_cookie_is_http_only_and_secure_over_https(ledger):
    client = ConsoleClient(TestClient(create_app(ledger), base_url="https://testserver"))
    [redirect] = client.sign_in(ledger.create_key("support", ["read"])).response.history
    assert {"HttpOnly", "Secure", "SameSite=lax", "Path=/console"} <= set(redirect.headers["set-cookie"].split("; "))


def test_unsigned_session_cookie_is_ignored(ledger, make_anonymous_client):
    principal, client = Sessions(ledger).create_from_link(ledger.sign_in_token()), make_anonymous_client()
    client.http.cookies["sendbook_session"] = principal.id
    assert not is_signed_in(client)


def test_sign_in_redirects_to_requested_page(ledger, make_anonymous_client):
    client = make_anonymous_client()
    sign_in_page = client.get_page("/deliveries", q="a+b@example.com")
    page = client.submit_form(sign_in_page, "Sign in", key=ledger.create_key("k", ["read"]))
    assert page.get_text("h1") == "Deliveries for “a+b@example.com”"


@pytest.mark.parametrize("next_url", ["https://example.com/", "//example.com/console/", "/v1/events"])
def test_sign_in_ignores_next_url_outside_console(ledger, make_anonymous_client, next_url):
    page = make_anonymous_client().post_form("/sign-in", key=ledger.create_key("k", ["read"]), next=next_url)
    assert page.response.history[0].headers["location"] == "/console/"


def test_oversized_form_gets_413(make_anonymous_client):
    assert make_anonymous_client().post_form("/sign-in", key="k" * MAX_FORM_BYTES).status == 413


def test_console_works_when_mounted_under_prefix(ledger, create_dead_letter):
    id, parent_app = create_dead_letter("a"), FastAPI()
    parent_app.mount("/internal/mail", create_app(ledger))
    client = ConsoleClient(TestClient(parent_app), "/internal/mail/console")
    client.submit_form(client.get_url("/internal/mail/"), "Sign in", key=ledger.create_key("k", ["admin"]))
    for path in ("/", "/deliveries", "/dead-letters", "/channels", "/suppressions", f"/deliveries/{id}"):
        page = client.get_page(path)
        urls = {tag[name] for name in ("href", "src", "action") for tag in page.html.select(f"[{name}]")} - {"#main"}
        assert all(url.startswith(client.base_path + "/") for url in urls)
    assert {client.http.get(link["href"]).status_code for link in page.html.select("link")} == {200}
    assert client.submit_form(page, "Retry this delivery").notice == "Queued again."


def test_database_error_returns_500_page_and_logs_details(admin, db, caplog):
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("DROP TABLE sendbook_keys")
    page = admin.get_page("/")
    assert (page.status, page.get_text("h1")) == (500, "The ledger reported a fault")
    assert "sendbook_keys" in caplog.text and "sendbook_keys" not in page.source
