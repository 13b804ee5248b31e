"""Authorization tests that iterate over all routes. A new route fails here until it is added to ROUTES."""

from typing import NamedTuple

import pytest
from fastapi.routing import iter_route_contexts

from sendbook import Outcome, keygen
from sendbook.web import create_app
from tests.support.internals import get_store
from tests.web.helpers import create_http_client, make_notification, parse_problem, read_event_feed, sqlite_only

# The scopes of the routes that a key with each single scope may call. None is a route that accepts any key.
ALLOWED_ROUTE_SCOPES = {
    "send": {None, "send"},
    "read": {None, "read"},
    "content": {None},
    "retry": {None, "retry"},
    "operate": {None, "retry", "operate"},
    "admin": {None, "send", "read", "retry", "operate", "admin"},
}
SIGNED_ROUTES = {"POST /receipts/{channel}", "GET /unsubscribe/{token}", "POST /unsubscribe/{token}"}
PUBLIC_ROUTES = {"GET /healthz", "GET /readyz", *SIGNED_ROUTES}
ADDRESS = "hidden-person@example.test"
ADDRESS_BODY = {"to": ADDRESS}
WRONG_SCOPE = (403, "wrong-scope")
WRONG_TENANT = (403, "wrong-tenant")


class RouteCase(NamedTuple):
    scope: str | None
    cross_tenant_status: int
    """The expected status when a tenant's key requests the resource of another tenant."""
    body: dict | None = None


ROUTES = {
    # The content differs from the seeded notification, so this would conflict if tenants shared idempotency keys.
    "POST /v1/notifications": RouteCase("send", 201, make_notification("seeded-key", body="Different content.")),
    "GET /v1/notifications/{id}": RouteCase("read", 404),
    "GET /v1/deliveries": RouteCase("read", 200),
    "GET /v1/deliveries/{id}": RouteCase("read", 404),
    "GET /v1/deliveries/{id}/history": RouteCase("read", 404),
    "GET /v1/deliveries/{id}/proof": RouteCase("read", 404),
    "POST /v1/deliveries/{id}/cancel": RouteCase("retry", 404),
    "POST /v1/deliveries/{id}/retry": RouteCase("retry", 404),
    "GET /v1/dead-letters": RouteCase("read", 200),
    "POST /v1/bulk/retry": RouteCase("retry", 200, {}),
    "POST /v1/bulk/cancel": RouteCase("retry", 200, {}),
    "GET /v1/suppressions": RouteCase("read", 200),
    "POST /v1/suppressions": RouteCase("operate", 200, ADDRESS_BODY),
    "POST /v1/suppressions/lift": RouteCase("operate", 200, ADDRESS_BODY),
    "POST /v1/channels/{channel}/pause": RouteCase("operate", 403),
    "POST /v1/channels/{channel}/resume": RouteCase("operate", 403),
    "GET /v1/holds": RouteCase("read", 200),
    "POST /v1/receipts": RouteCase("operate", 403, {"kind": "delivered", "provider_id": "provider-1"}),
    "GET /v1/receipts/unmatched": RouteCase("read", 403),
    "POST /v1/erasures": RouteCase("admin", 200, ADDRESS_BODY),
    "GET /v1/checkpoint": RouteCase("read", 200),
    "GET /v1/events": RouteCase("read", 200),
    "GET /v1/stats": RouteCase("read", 200),
    "GET /v1/alerts": RouteCase("read", 403),
    "GET /v1/doctor": RouteCase("read", 403),
    "GET /metrics": RouteCase("read", 200),
    "GET /openapi.json": RouteCase(None, 200),
}


@pytest.fixture
def ledger(open_ledger, provider, tmp_path):
    keygen(tmp_path / "k")
    channels = {"email": provider.make_channel(), "hidden-channel": provider.make_channel()}
    return open_ledger({"checkpoints": {"key": str(tmp_path / "k")}}, channels=channels)


def seed_ledger(ledger, provider, tenant):
    """Record a dead letter, a duplicate, a suppression, an unmatched receipt and a pause. Return the delivery's ID.

    Every private string contains "hidden".
    """
    provider.script_outcomes("seeded-key", Outcome.content_rejected("refused", "The provider's hidden message."))
    notification = make_notification("seeded-key", channel="hidden-channel", to=ADDRESS, tenant=tenant, body="hidden")
    id = ledger.send(notification).id
    ledger.send(notification)
    ledger.work(drain=True)
    ledger.suppress(ADDRESS, tenant=tenant, reason="A hidden reason.")
    ledger.receipt(kind="bounced", provider_id="unmatched", to=ADDRESS, tenant=tenant, detail="hidden")
    ledger.pause("email", reason="A hidden reason.")
    ledger.checkpoint()
    return id


def call_route(client, route, id="seeded-key", **parameters):
    method, path = route.split()
    body = ROUTES[route].body
    arguments = {"params": parameters} if body is None else {"json": body | parameters}
    return client.request(method, path.format(id=id, channel="email"), **arguments)


@sqlite_only
def test_route_table_lists_every_route(ledger):
    routes = iter_route_contexts(create_app(ledger).routes)
    registered_routes = {f"{method} {route.path_format}" for route in routes for method in route.methods or ["MOUNT"]}
    console_routes = {"GET /", "HEAD /", "GET /console", "HEAD /console", "MOUNT /console/{path}"}
    assert registered_routes == ROUTES.keys() | PUBLIC_ROUTES | console_routes


def test_missing_or_invalid_key_is_rejected_without_writes(ledger, provider, make_client):
    id = seed_ledger(ledger, provider, None)
    anonymous_client, events_before = make_client(), list(ledger.events())
    with (
        create_http_client(anonymous_client.base_url, "sbk_wrong") as invalid_key_client,
        create_http_client(anonymous_client.base_url, ledger.sign_in_token()) as link_token_client,
    ):
        for route in ROUTES:
            for client in (anonymous_client, invalid_key_client, link_token_client):
                assert parse_problem(response := call_route(client, route, id)) == (401, "unauthenticated"), route
                assert response.headers["www-authenticate"] == "Bearer"
    assert list(ledger.events()) == events_before


@sqlite_only
@pytest.mark.parametrize("scope", ALLOWED_ROUTE_SCOPES)
def test_scope_allows_exactly_its_routes_and_only_allowed_post_writes(ledger, provider, make_client, scope):
    id, client = seed_ledger(ledger, provider, None), make_client(scope)
    for route, case in ROUTES.items():
        events_before, response = list(ledger.events()), call_route(client, route, id)
        if is_allowed := case.scope in ALLOWED_ROUTE_SCOPES[scope]:
            assert response.status_code in (200, 409), route
        else:
            assert parse_problem(response) == WRONG_SCOPE, route
        assert (is_allowed and route.startswith("POST")) or list(ledger.events()) == events_before, route


def test_proof_signs_checkpoint_only_for_operate_key_without_tenant(ledger, make_client, tmp_path):
    path = f"/v1/deliveries/{ledger.send(make_notification('k', tenant='acme')).id}/proof"
    clients = [make_client("read", "content", "send", "retry"), make_client("admin", tenant="acme")]
    for client in clients:
        assert parse_problem(response := client.get(path)) == (409, "not-checkpointed")
        assert "sendbook checkpoint" in response.json()["detail"]
    assert (ledger.latest_checkpoint(), list(tmp_path.glob("*.checkpoint"))) == (None, [])
    assert make_client("read", "operate").get(path).status_code == 200
    checkpoint = ledger.latest_checkpoint()
    assert [client.get(path).json()["checkpoint"] for client in clients] == [checkpoint.note] * 2


@sqlite_only
def test_required_scope_is_sufficient_and_exposes_no_personal_data(ledger, provider, make_client):
    id = seed_ledger(ledger, provider, None)
    clients_by_scope = {scope: make_client(scope or "send") for scope in {case.scope for case in ROUTES.values()}}
    for route, case in ROUTES.items():
        response = call_route(clients_by_scope[case.scope], route, id)
        assert response.status_code in (200, 409), route
        assert "hidden" not in response.text.replace("hidden-channel", ""), route
    assert parse_problem(clients_by_scope["read"].get(f"/v1/deliveries/{id}/proof?content=true")) == WRONG_SCOPE
    redirect_response = clients_by_scope["operate"].post(f"/v1/deliveries/{id}/retry", json={"to": "me@example.test"})
    assert parse_problem(redirect_response) == WRONG_SCOPE


@sqlite_only
def test_content_scope_unmasks_addresses(ledger, provider, make_client):
    id, reader = seed_ledger(ledger, provider, None), make_client("read", "content")
    for path in (f"deliveries/{id}", f"deliveries/{id}/history", "suppressions", "receipts/unmatched"):
        assert ADDRESS in reader.get(f"/v1/{path}").text
    assert make_client("read").get(f"/v1/deliveries/{id}").json()["to"] == "h•••@example.test"


@sqlite_only
def test_address_in_key_ref_or_receipt_id_is_masked_without_content_scope(ledger, make_client):
    id = ledger.send(make_notification(f"reset:{ADDRESS}", ref="call +15550100042 re order@17")).id
    ledger.receipt(kind="delivered", id=f"unknown:{ADDRESS}")
    reader = make_client("read")
    status = reader.get(f"/v1/deliveries/{id}").json()
    assert (status["key"], status["ref"]) == ("reset:h•••@example.test", "call •••42 re order@17")
    assert reader.get("/v1/receipts/unmatched").json()["items"][0]["id"] == "unknown:h•••@example.test"


def test_tenant_key_cannot_lift_suppression_that_operator_made(ledger, make_client):
    client = make_client("admin", tenant="acme")
    ledger.suppress(ADDRESS, tenant="acme")
    assert client.post("/v1/suppressions", json=ADDRESS_BODY).json()["result"] == "suppressed"
    assert client.post("/v1/suppressions/lift", json=ADDRESS_BODY).json()["still_suppressed"]
    assert parse_problem(client.post("/v1/suppressions/lift", json=ADDRESS_BODY)) == (403, "operator-suppression")
    assert len(list(ledger.suppressions(ADDRESS))) == 1


def test_no_route_names_channel_that_is_not_granted(ledger, provider, make_client):
    id = seed_ledger(ledger, provider, "acme")
    ledger.pause("hidden-channel")
    ledger.suppress(ADDRESS, tenant="acme", channel="hidden-channel", category="news")
    targets = [{"channel": channel, "to": "b@example.test"} for channel in ("email", "hidden-channel")]
    held_id = ledger.send(key="held", targets=targets, body="Hello", tenant="acme").id
    ledger.checkpoint()
    client = make_client("admin", tenant="acme", channels=["email"])
    for route in sorted(ROUTES):
        for target_id in (id, held_id, ledger.deliveries(held_id)[0].id):
            assert "hidden-channel" not in (response := call_route(client, route, target_id)).text, route
            assert response.status_code < 500, route
    lift = client.post("/v1/suppressions/lift", json={**ADDRESS_BODY, "category": "other"})
    assert lift.json()["remaining"] and "hidden-channel" not in lift.text
    [alias] = client.get("/v1/stats").json()["channels"].keys() - {"email"}
    assert id in [item["id"] for item in client.get("/v1/deliveries", params={"channel": alias}).json()["items"]]
    assert f"Queued for {alias}" in client.get(f"/v1/deliveries/{id}/history").text


@pytest.mark.parametrize("owner_tenant", ["hidden-tenant", None])
def test_tenant_key_cannot_read_or_modify_other_tenants_data(ledger, provider, make_client, owner_tenant):
    id = seed_ledger(ledger, provider, owner_tenant)
    client = make_client("admin", tenant="own-tenant", channels=["email"])
    head_position = list(ledger.events())[-1].position
    for route, case in ROUTES.items():
        assert (response := call_route(client, route, id)).status_code == case.cross_tenant_status, route
        assert "hidden" not in response.text, route
        assert case.cross_tenant_status == 404 or id not in response.text, route
        if route not in ("GET /v1/checkpoint", "GET /openapi.json"):
            assert parse_problem(call_route(client, route, id, tenant="hidden-tenant")) == WRONG_TENANT, route
    assert parse_problem(client.post("/v1/suppressions", json={**ADDRESS_BODY, "all_tenants": True})) == WRONG_TENANT
    mixed_batch = [make_notification("own-key"), make_notification("x", tenant="hidden-tenant")]
    assert parse_problem(client.post("/v1/notifications", json=mixed_batch)) == WRONG_TENANT
    for query in ({"to": ADDRESS}, {"status": "failed"}):
        assert client.get("/v1/deliveries", params=query).json()["items"] == []
    assert client.get("/v1/suppressions", params=ADDRESS_BODY).json()["items"] == []
    assert client.get("/v1/stats").json()["total"]["recorded"] == 1
    assert {event.data.get("tenant") for event in ledger.events(head_position)} == {"own-tenant"}
    assert (ledger.status(id).status, ledger.status(id).to) == ("failed", ADDRESS)
    assert [suppression.tenant for suppression in ledger.suppressions(ADDRESS)] == [owner_tenant]


def test_other_tenants_id_or_key_gets_same_response_as_unknown_one(ledger, provider, make_client):
    client = make_client("admin", tenant="own-tenant")
    notification_id = get_store(ledger).id_factory.compute_notification_id("other-tenant", "seeded-key").hex()

    def fetch_responses():
        routes = [route for route in ROUTES if "{id}" in route]
        return [call_route(client, route, id).text for route in routes for id in (notification_id, "seeded-key")]

    responses_before = fetch_responses()
    assert ledger.status(seed_ledger(ledger, provider, "other-tenant")).notification_id == notification_id
    assert fetch_responses() == responses_before


def test_tenant_feed_contains_exactly_that_tenants_events(ledger, provider, make_client):
    events_by_tenant = {}
    for tenant in ("first", "second", None):
        head_position = get_store(ledger).recorder.get_head_position()
        if tenant:
            # Makes one tenant's event the first in the recipient stream, which all tenants share.
            ledger.send(make_notification("early", to=ADDRESS, tenant=tenant))
            ledger.erase(ADDRESS, tenant=tenant)
        seed_ledger(ledger, provider, tenant)
        ledger.resume("email")
        new_events = ledger.events(head_position)
        events_by_tenant[tenant] = [event for event in new_events if not event.type.startswith("channel-")]
    for tenant in ("first", "second"):
        events = read_event_feed(make_client("read", tenant=tenant), page_size=3)
        assert [event["position"] for event in events] == [event.position for event in events_by_tenant[tenant]]
        assert "dead-lettered" in [event["type"] for event in events]
        assert [event["version"] for event in events if event["type"] == "recipient-suppressed"] == [0]


def test_tenant_key_gets_no_suggestion_of_similar_tenant(ledger, make_client):
    ledger.send(key="a", channel="email", to=ADDRESS, body="b", tenant="acme")
    tenant_client, operator_client = make_client("admin", tenant="acmee"), make_client("admin")
    for path, body in {"/v1/erasures": {"to": [ADDRESS]}, "/v1/bulk/retry": {}, "/v1/bulk/cancel": {}}.items():
        response = tenant_client.post(path, json=body)
        assert (response.status_code, "Did you mean" in response.text) == (200, False)
        assert "Did you mean" in operator_client.post(path, json=body | {"tenant": "acmee"}).text
