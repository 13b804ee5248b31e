"""Security tests that iterate over the console's routing tables, so that they cover new pages and forms."""

import pytest

from sendbook import Outcome
from sendbook.web.console.routes import FORM_HANDLERS, PAGE_HANDLERS

GROUP_PARAMS = {"channel": "once", "cause": "attempts-exhausted"}
FORM_FIELDS = {**GROUP_PARAMS, "position": "4", "to": "blocked@example.com"}
RETRY_FORMS = {"/deliveries/{id}/cancel", "/deliveries/{id}/retry", "/dead-letters/retry", "/dead-letters/discard"}
XSS_PAYLOAD = '"><img src=x onerror=alert(1)>'
both_databases = pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)


def fetch_all_pages(client, id, **query):
    return {path: client.get_page(path.format(id=id), **GROUP_PARAMS, **query) for path in PAGE_HANDLERS}


def get_head_position(ledger):
    return max(event.position for event in ledger.events())


def test_anonymous_client_is_redirected_without_writes(ledger, make_anonymous_client, create_dead_letter):
    id, client, head_before = create_dead_letter("a"), make_anonymous_client(), get_head_position(ledger)
    pages = list(fetch_all_pages(client, id).values())
    pages += [client.post_form(path.format(id=id), **FORM_FIELDS) for path in FORM_HANDLERS]
    assert {page.get_text("h1") for page in pages} == {"Sign in to the console"}
    assert get_head_position(ledger) == head_before


@pytest.mark.parametrize(
    ("scopes", "allowed_forms"),
    [(("content", "send"), set()), (("retry",), RETRY_FORMS), (("operate",), FORM_HANDLERS.keys())],
)
def test_scope_decides_which_forms_are_shown_and_accepted(
    ledger, make_signed_in_client, create_dead_letter, scopes, allowed_forms
):
    id, client = create_dead_letter("a"), make_signed_in_client("read", *scopes)
    ledger.suppress("blocked@example.com")
    ledger.pause("email")
    pages = fetch_all_pages(client, id, to="blocked@example.com").values()
    actions = {form["action"] for page in pages for form in page.html.select("main form[method=post]")}
    assert actions == {"/console" + path.format(id=id) for path in allowed_forms}
    for path in FORM_HANDLERS:
        head_before = get_head_position(ledger)
        fields = {name: value for name, value in FORM_FIELDS.items() if name != "to" or "suppressions" in path}
        status = client.post_form(path.format(id=id), **fields).status
        assert (status != 403) == (path in allowed_forms), path
        assert status != 403 or get_head_position(ledger) == head_before


def test_no_page_writes_with_read_scope(ledger, make_signed_in_client, create_dead_letter):
    id, head_before = create_dead_letter("a"), get_head_position(ledger)
    for client in (make_signed_in_client("read", "content", "retry"), make_signed_in_client("admin", tenant="shop")):
        fetch_all_pages(client, id)
    page = make_signed_in_client("read").get_page(f"/deliveries/{id}/proof")
    assert page.status == 409 and "sendbook checkpoint" in page.get_text()
    assert (get_head_position(ledger), ledger.latest_checkpoint()) == (head_before, None)


def test_every_form_requires_session_csrf_token_and_same_origin(ledger, make_signed_in_client, create_dead_letter):
    id, admin, other_admin = create_dead_letter("a"), make_signed_in_client("admin"), make_signed_in_client("admin")
    head_before = get_head_position(ledger)
    valid_token, other_token = admin.fetch_csrf_token(), other_admin.fetch_csrf_token()
    invalid_requests = [("", {}), ("é", {}), (other_token, {}), (valid_token, {"sec-fetch-site": "same-site"})]
    for path in (*FORM_HANDLERS, "/sign-in", "/sign-out"):
        for csrf_token, headers in invalid_requests:
            data = {**FORM_FIELDS, "csrf": csrf_token}
            response = admin.http.post("/console" + path.format(id=id), data=data, headers=headers)
            assert response.status_code == 403 and "came from another site" in response.text
    assert get_head_position(ledger) == head_before


@both_databases
def test_no_page_shows_other_tenants_data(ledger, make_signed_in_client, create_dead_letter):
    foreign_id = create_dead_letter("foreign-key", tenant="foreign", ref="foreign-ref", body="foreign-body")
    ledger.send(key="other", channel="email", tenant="foreign", body="x")
    ledger.suppress("blocked@example.com", tenant="foreign", reason="foreign-reason")
    ledger.pause("once", actor="foreign-operator")
    own_id, client = create_dead_letter("own", tenant="shop"), make_signed_in_client("admin", tenant="shop")
    for id in (own_id, foreign_id):
        assert [path for path, page in fetch_all_pages(client, id).items() if "foreign" in page.source] == []
    assert {page.status for path, page in fetch_all_pages(client, foreign_id).items() if "{id}" in path} == {404}
    for text in (foreign_id, "foreign-key", "foreign-ref", "foreign-key@example.com", "blocked@example.com"):
        page = client.get_page("/deliveries", q=text)
        assert "Nothing matches" in page.get_text() and "suppressed." not in page.get_text()
    assert client.get_page("/suppressions", to="blocked@example.com").get_texts("tbody tr") == []
    assert client.get_page("/deliveries").delivery_ids == [own_id]
    assert client.get_page("/deliveries", tenant="foreign").status == 403
    assert client.get_page("/").get_texts(".stat-tiles strong")[::5] == ["1", "0"]
    assert client.get_page("/channels").get_texts("h2") == ["once"]


@both_databases
def test_no_form_modifies_other_tenants_data(ledger, make_signed_in_client, create_dead_letter):
    foreign_id, client = create_dead_letter("a", tenant="foreign"), make_signed_in_client("admin", tenant="shop")
    ledger.suppress("blocked@example.com", tenant="foreign")
    ledger.suppress("blocked@example.com", all_tenants=True)
    ledger.pause("email")
    for path in FORM_HANDLERS:
        for extra_fields in ({}, {"tenant": "foreign"}, {"all_tenants": "on"}, {"channel": "email"}, {"channel": "*"}):
            client.post_form(path.format(id=foreign_id), **FORM_FIELDS | extra_fields)
    assert ledger.history(foreign_id)[-1].type == "dead-lettered"
    scopes = [(suppression.tenant, suppression.all_tenants) for suppression in ledger.suppressions()]
    assert scopes == [(None, True), ("foreign", False)]
    assert [hold.channel for hold in ledger.holds()] == ["email"]


def test_no_page_shows_personal_data_without_content_scope(ledger, make_signed_in_client, create_dead_letter):
    outcome = Outcome.transient("450", "private-detail about private-address@example.com")
    id = create_dead_letter(
        "reset:private-key@example.com",
        outcome,
        ref="private-ref@example.com",
        to="private-address@example.com",
        subject="private-subject",
        body="private-body",
    )
    ledger.retry(id, to="private-correction@example.com", reason="private-reason")
    ledger.cancel(id)
    create_dead_letter("b", to="https://example.com/private-token")
    ledger.suppress("private-correction@example.com", reason="private-block")
    ledger.pause("once", reason="private-pause")
    unmasked_pages = fetch_all_pages(make_signed_in_client("read", "content"), id)
    unmasked_html = "".join(page.source for page in unmasked_pages.values())
    markers = ("key", "ref", "detail", "address", "subject", "body", "correction", "reason", "token", "block", "pause")
    assert [marker for marker in markers if f"private-{marker}" not in unmasked_html] == []
    masked_pages = fetch_all_pages(make_signed_in_client("read", "operate"), id)
    assert [path for path, page in masked_pages.items() if "private" in page.source or page.status != 200] == []
    assert "p•••@example.com" in masked_pages["/deliveries/{id}"].get_text()


def test_retry_to_new_address_requires_content_scope(ledger, make_signed_in_client, create_dead_letter):
    id = create_dead_letter("a")
    page = make_signed_in_client("read", "operate").post_form(f"/deliveries/{id}/retry", to="me@example.com")
    assert page.status == 403 and "content scope" in page.get_text()
    assert ledger.status(id).to == "a@example.com"


def test_every_page_escapes_user_input(ledger, admin, create_dead_letter):
    fields = dict.fromkeys(("to", "ref", "subject", "body", "html", "tenant", "kind", "category"), XSS_PAYLOAD)
    id = create_dead_letter(XSS_PAYLOAD, Outcome.transient("503", XSS_PAYLOAD), **fields)
    ledger.suppress(XSS_PAYLOAD, tenant=XSS_PAYLOAD, reason=XSS_PAYLOAD, actor=XSS_PAYLOAD)
    ledger.pause("once", reason=XSS_PAYLOAD, actor=XSS_PAYLOAD)
    pages = list(fetch_all_pages(admin, id).values())
    pages += fetch_all_pages(admin, id, q=XSS_PAYLOAD, to=XSS_PAYLOAD, tenant=XSS_PAYLOAD).values()
    pages += [admin.get_page("/sign-in", token=XSS_PAYLOAD, next=XSS_PAYLOAD), admin.get_page("/", channel=XSS_PAYLOAD)]
    assert {page.status for page in pages} == {200}
    html_pages = [page for page in pages if "content-disposition" not in page.response.headers]
    assert [page.response.url for page in html_pages if "<img src=x" in page.source] == []
    assert admin.get_page(f"/deliveries/{id}").get_texts("pre[dir]") == [XSS_PAYLOAD] * 3


def test_every_page_sets_security_headers_and_has_no_inline_script_or_style(admin, create_dead_letter):
    pages = fetch_all_pages(admin, create_dead_letter("a")).values()
    for page in (*pages, admin.get_page("/sign-in"), admin.get_page("/nowhere")):
        headers = page.response.headers
        assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(headers["content-security-policy"].split("; "))
        assert headers["cache-control"] == "no-store"
        assert not page.html.select("script, style, [style]")


@pytest.mark.parametrize("malformed_value", ["9" * 30, "\0", "x" * 9000], ids=["huge", "nul", "long"])
def test_malformed_parameter_never_causes_server_error(admin, create_dead_letter, malformed_value):
    id = create_dead_letter("a")
    names = ("q", "after", "status", "channel", "cause", "tenant", "to", "window")
    pages = [
        admin.get_page(path.format(id=id), **GROUP_PARAMS | {name: malformed_value})
        for path in PAGE_HANDLERS
        for name in names
        if "{" not in path
    ]
    names = ("position", "per_second", "expires_in", "channel", "to", "reason")
    csrf_token = admin.fetch_csrf_token()
    responses = [
        admin.http.post(
            "/console" + path.format(id=id),
            data={**FORM_FIELDS, name: malformed_value, "csrf": csrf_token},
            follow_redirects=False,
        )
        for path in FORM_HANDLERS
        for name in names
    ]
    statuses = {response.status_code for response in responses} | {page.status for page in pages}
    assert statuses <= {200, 303, 400, 404, 409}
