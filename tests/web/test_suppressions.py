"""The suppression routes, and the console's page."""

import pytest
from starlette.testclient import TestClient

from sendbook.web import create_app
from tests.support.suppressions import ANN, CHANNELS, find_blocked_channels, send_accepted
from tests.web.console.console_client import ConsoleClient
from tests.web.helpers import parse_problem


@pytest.fixture
def ledger(open_ledger):
    return open_ledger(channels=CHANNELS)


@pytest.fixture
def sign_in(ledger):
    """Return a function that signs in to the console with a new API key."""
    with TestClient(create_app(ledger)) as http_client:

        def sign_in(**key_options):
            client = ConsoleClient(http_client)
            client.sign_in(ledger.create_key("staff", ["read", "operate"], **key_options))
            return client

        yield sign_in


def test_routes_accept_and_list_medium_channel_and_source(ledger, api):
    for scope in ({"medium": "email"}, {"channel": "codes"}):
        assert api.post("/v1/suppressions", json={"to": ANN, **scope}).json() == {"result": "suppressed"}
    assert find_blocked_channels(ledger, tenant="acme") == {"email", "bulk", "codes"}
    items = api.get("/v1/suppressions").json()["items"]
    assert [(item["medium"], item["channel"]) for item in items] == [(None, "codes"), ("email", None)]
    response = api.post("/v1/suppressions/lift", json={"to": ANN, "medium": "email", "source": "manual"})
    assert response.json() == {"result": "lifted", "still_suppressed": True, "remaining": items[:1]}
    assert api.post("/v1/suppressions/lift", json={"to": ANN, "cursor": items[0]["cursor"]}).json() == {
        "result": "lifted"
    }


def test_tenant_key_neither_lifts_nor_reads_suppressions_beyond_its_own(ledger, make_client):
    client = make_client("read", "operate", tenant="acme")
    for scope in ({}, {"tenant": "rival"}, {"tenant": "acme"}):
        ledger.suppress(ANN, **scope)
    operator_suppressions = list(ledger.suppressions())
    assert client.post("/v1/suppressions", json={"to": ANN}).json() == {"result": "suppressed"}
    lifted = client.post("/v1/suppressions/lift", json={"to": ANN}).json()
    assert (lifted["result"], [(item["tenant"], item["to"] == ANN) for item in lifted["remaining"]]) == (
        "lifted",
        [("acme", False)],
    )
    assert parse_problem(client.post("/v1/suppressions/lift", json={"to": ANN})) == (403, "operator-suppression")
    for suppression in operator_suppressions[1:]:
        response = client.post("/v1/suppressions/lift", json={"to": ANN, "cursor": suppression.cursor}).json()
        assert (response["result"], response["still_suppressed"]) == ("not-suppressed", True)
    assert list(ledger.suppressions()) == operator_suppressions


@pytest.mark.parametrize("path", ["/v1/suppressions", "/v1/suppressions/lift"])
@pytest.mark.parametrize("fields", [{"as_tenant": False}, {"actor": "system"}, {"origin": "provider"}])
def test_request_cannot_set_fields_that_come_from_its_key(ledger, make_client, path, fields):
    ledger.suppress(ANN, tenant="acme")
    suppressions = list(ledger.suppressions())
    response = make_client("operate", tenant="acme").post(path, json={"to": ANN, **fields})
    assert (response.status_code, list(ledger.suppressions())) == (422, suppressions)


def test_console_ignores_as_tenant_in_form_of_tenant(ledger, sign_in):
    ledger.suppress(ANN, tenant="acme")
    [suppression] = ledger.suppressions()
    console = sign_in(tenant="acme", channels=["email"])
    page = console.post_form("/suppressions/lift", to=ANN, cursor=str(suppression.cursor), as_tenant="false")
    assert (page.status, list(ledger.suppressions())) == (403, [suppression])


def test_console_lifts_only_the_entry_of_its_row(ledger, sign_in):
    send_accepted(ledger, "a", "email")
    ledger.receipt(id="a", kind="bounced", cause="invalid-address")
    console = sign_in()
    page = console.get_page("/suppressions", to=ANN)
    ledger.receipt(id="a", kind="complained")
    assert "another suppression" in console.submit_form(page, "Lift the suppression").notice
    assert [suppression.source for suppression in ledger.suppressions()] == ["complaint"]


def test_console_adds_and_shows_medium_and_channel(ledger, sign_in):
    console = sign_in()
    console.submit_form(console.get_page("/suppressions"), "Suppress", to=ANN, medium="email")
    page = console.submit_form(console.get_page("/suppressions"), "Suppress", to=ANN, channel="codes")
    assert page.get_texts("td[data-label=Stops]") == [
        "all messages of every tenant on channel codes",
        "all messages of every tenant by email",
    ]


def test_console_offers_tenant_no_lift_of_operator_suppression(ledger, sign_in):
    ledger.suppress(ANN, tenant="acme")
    console = sign_in(tenant="acme", channels=["email"])
    assert "Lift the suppression" not in console.get_page("/suppressions", to=ANN).button_labels
    assert console.post_form("/suppressions/lift", to=ANN).status == 403
    assert len(list(ledger.suppressions())) == 1


def test_tenant_lift_of_address_suppressed_for_all_tenants_is_forbidden(ledger, make_client):
    client = make_client("read", "operate", tenant="acme")
    assert client.post("/v1/suppressions/lift", json={"to": ANN}).json() == {"result": "not-suppressed"}
    ledger.suppress(ANN)
    assert parse_problem(client.post("/v1/suppressions/lift", json={"to": ANN})) == (403, "operator-suppression")
    assert len(list(ledger.suppressions(ANN))) == 1
