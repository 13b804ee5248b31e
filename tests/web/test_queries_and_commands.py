from sendbook import Outcome, check_proof, keygen
from tests.web.helpers import NOTIFICATION, make_notification, parse_problem, read_event_feed, sqlite_only


def fetch_all_items(api, path, **query):
    page = api.get(path, params={**query, "limit": 2}).json()
    remaining_items = fetch_all_items(api, path, **{**query, "after": page["cursor"]}) if page["cursor"] else []
    return page["items"] + remaining_items


def test_status_and_history_resolve_id_or_key_with_slashes(api, ledger):
    id = ledger.send(make_notification("orders/7 shipped?")).id
    ledger.work(drain=True)
    for identifier in (id, "orders%2F7%20shipped%3F"):
        assert api.get(f"/v1/deliveries/{identifier}").json() == ledger.status(id).model_dump(mode="json")
        lines = api.get(f"/v1/deliveries/{identifier}/history").json()["items"]
        assert lines == [line.model_dump(mode="json") for line in ledger.history(id)]
    recipient_lines = api.get(f"/v1/deliveries/{id}/history?for_recipient=true").json()["items"]
    assert [line["text"] for line in recipient_lines] == ["Queued.", "Handed to the provider."]
    for unknown_id in ("%00", "%ff", "%ed%a0%bd", "x" * 5000, ""):
        assert parse_problem(api.get(f"/v1/deliveries/{unknown_id}")) == (404, "not-found")
    assert parse_problem(api.get(f"/v1/deliveries/{id}?as_of=2001-01-01T00:00:00Z")) == (404, "not-found")

    ledger.send(key="both", body="Hi", targets=[{"channel": "email", "to": to} for to in ("a@x.test", "b@x.test")])
    assert [item["to"] for item in api.get("/v1/notifications/both").json()["items"]] == ["a@x.test", "b@x.test"]


def test_cursor_pagination_returns_each_item_once(api, ledger):
    keys = [f"k{index}" for index in range(5)]
    for key in keys:
        ledger.send(make_notification(key, ref="order"))
        ledger.suppress(f"{key}@x.test")
        ledger.receipt(kind="delivered", provider_id=key)
    assert [item["key"] for item in fetch_all_items(api, "/v1/deliveries", ref="order")] == keys
    assert [item["key"] for item in fetch_all_items(api, "/v1/deliveries", newest_first=True)] == keys[::-1]
    assert [item["to"][:2] for item in fetch_all_items(api, "/v1/suppressions")] == keys[::-1]
    assert [item["provider_id"] for item in fetch_all_items(api, "/v1/receipts/unmatched")] == keys
    assert read_event_feed(api, page_size=4) == [event.model_dump(mode="json") for event in ledger.events()]


def test_commands_take_effect_and_record_key_name_as_actor(api, ledger, provider):
    for key in "abc":
        provider.script_outcomes(key, Outcome.content_rejected("too-long"))
        ledger.send(make_notification(key))
    ledger.work(drain=True)
    group = {"channel": "email", "cause": "content-rejected"}
    assert api.get("/v1/dead-letters").json()["items"] == [{**group, "deliveries": 3}]
    assert api.post("/v1/deliveries/a/retry", json={"to": "new@x.test"}).json()["result"] == "retrying"
    assert api.post("/v1/deliveries/a/cancel", json={"reason": "A mistake."}).json() == {"result": "stopped"}
    assert api.post("/v1/bulk/retry", json={**group, "preview": True}).json()["matched"] == 2
    assert api.post("/v1/bulk/retry", json=group).json()["results"] == {"retrying": 2}
    assert api.post("/v1/bulk/cancel", json={"status": "queued", "key": "b"}).json()["results"] == {"stopped": 1}
    assert api.post("/v1/channels/*/pause").json() == {"result": "paused"}
    assert [hold["channel"] for hold in api.get("/v1/holds").json()["items"]] == ["*"]
    assert api.post("/v1/channels/*/resume").json() == {"result": "resumed"}
    assert api.post("/v1/suppressions", json={"to": "x@x.test"}).json() == {"result": "suppressed"}
    assert api.post("/v1/suppressions/lift", json={"to": "x@x.test"}).json() == {"result": "lifted"}
    assert api.post("/v1/receipts", json={"kind": "delivered", "id": "c"}).json()["result"] == "recorded"
    assert parse_problem(api.post("/v1/deliveries/c/retry")) == (409, "illegal-transition")
    assert [delivery.status for delivery in ledger.list()] == ["cancelled", "cancelled", "delivered"]
    assert {event.data["actor"] for event in ledger.events() if "actor" in event.data} == {"ops"}


def test_proof_verifies_offline_after_erasure(open_ledger, provider, start_server, tmp_path):
    ledger = open_ledger({"checkpoints": {"key": str(tmp_path / "k")}}, channels={"email": provider.make_channel()})
    api, id = start_server(ledger)("admin"), ledger.send(NOTIFICATION).id
    assert parse_problem(api.get(f"/v1/deliveries/{id}/proof")) == (409, "not-checkpointed")
    assert parse_problem(api.get("/v1/checkpoint")) == (404, "not-found")
    public_key = keygen(tmp_path / "k")
    assert api.post("/v1/erasures", json={"to": NOTIFICATION["to"], "preview": True}).json()["deliveries"] == 1
    assert not ledger.status(id).erased
    assert api.post("/v1/erasures", json={"to": [NOTIFICATION["to"]]}).json()["cancelled"] == 1
    assert ledger.status(id).erased
    proof = api.get(f"/v1/deliveries/{id}/proof")
    assert check_proof(proof.text, public_key).id == id
    assert api.get("/v1/checkpoint").json()["note"] == proof.json()["checkpoint"]


@sqlite_only
def test_unknown_or_invalid_parameter_is_rejected(api, ledger):
    ledger.send(NOTIFICATION)
    for response, detail in [
        (api.post("/v1/erasures?preview=true", json={"to": NOTIFICATION["to"]}), 'unknown query parameter "preview".'),
        (api.get("/v1/deliveries?statu=failed"), 'unknown query parameter "statu". Did you mean "status"?'),
        (api.post("/v1/bulk/cancel", json={"status": "queued", "chanel": "sms"}), 'unknown field "chanel".'),
        (api.post("/v1/bulk/cancel"), "body: is required."),
        (api.get("/v1/deliveries?limit=1001"), "limit: input should be less than or equal to 1000."),
        (api.get("/v1/deliveries?since=today"), "since: must be a date and time with a zone"),
    ]:
        assert parse_problem(response) == (422, "invalid-input")
        assert response.json()["detail"].startswith(detail)
    assert ledger.status("order-1").status == "queued"
    assert parse_problem(api.get("/v2/deliveries")) == (404, "not-found")
    assert parse_problem(api.delete("/v1/events")) == (405, "method-not-allowed")
