import json
import socket
from contextlib import suppress

from sendbook.web import Limits
from tests.support.waiting import wait_until
from tests.web.helpers import NOTIFICATION, SEND_PATH, PartialRequest, make_notification, parse_problem, sqlite_only

pytestmark = sqlite_only
JSON_HEADERS = {"Content-Type": "application/json"}
BODY = json.dumps(NOTIFICATION).encode()


def test_oversized_body_or_missing_key_is_rejected_before_body_is_sent(api, make_client):
    for client, path, content_length, expected in [
        (api, SEND_PATH, 37 * 2**20, (413, "too-large")),
        (api, "/v1/suppressions", 3 * 2**20, (413, "too-large")),
        (make_client(), "/receipts/email", 3 * 2**20, (413, "too-large")),
        (make_client(), SEND_PATH, 1000, (401, "unauthenticated")),
    ]:
        with PartialRequest(client, content_length, path) as request:
            assert parse_problem(request.get_response()) == expected


def test_chunked_body_over_limit_gets_413_and_releases_memory_budget(ledger, start_server):
    api = start_server(ledger, limits=Limits(send_bytes=1000, held_bytes=1500))("send")
    for _ in range(3):
        response = api.post(SEND_PATH, content=iter([b" " * 600, b" " * 600, BODY]), headers=JSON_HEADERS)
        assert parse_problem(response) == (413, "too-large")
        assert "1,000 bytes" in response.json()["detail"]
    assert api.post(SEND_PATH, content=iter([b" " * 600, BODY]), headers=JSON_HEADERS).status_code == 201


def test_invalid_json_is_rejected_with_cause_on_send_and_fastapi_routes(api, ledger):
    for path in (SEND_PATH, "/v1/suppressions"):
        for body, code, expected_detail in [
            (b'{"key": "a",', "broken-json", "line 1 column 12"),
            (b'{"key": "\xff"}', "broken-json", "not valid JSON"),
            (b'{"key": "\\ud83d"}', "broken-json", "not valid JSON"),
            (b'{"data": NaN}', "broken-json", "not valid JSON"),
            (b'{"data": 1' + b"0" * 100_000 + b"}", "broken-json", "out of range"),
            (b"[" * 1_000_000, "too-deep", "limit of 64"),
        ]:
            response = api.post(path, content=body, headers=JSON_HEADERS)
            assert parse_problem(response) == (400, code)
            assert expected_detail in response.json()["detail"]
        assert parse_problem(api.post(path, data={"key": "a"})) == (415, "not-json")
        assert parse_problem(api.post(path, json="text")) == (422, "invalid-input")
    nested_response = api.post(SEND_PATH, json=make_notification("a", data=json.loads("[" * 65 + "]" * 65)))
    assert nested_response.json()["detail"] == "data: is nested deeper than the limit of 64."
    assert list(ledger.events()) == []


def test_per_key_limit_returns_429_and_server_limit_returns_503_until_requests_finish(ledger, start_server):
    make_client = start_server(ledger, limits=Limits(requests=2, requests_per_key=1))
    busy_client, second_client, third_client = make_client("admin"), make_client("admin"), make_client("admin")
    with PartialRequest(busy_client, len(BODY)) as first_request:
        response = busy_client.post(SEND_PATH, json=make_notification("refused"))
        assert (parse_problem(response), response.headers["retry-after"]) == ((429, "too-many-requests"), "1")
        with PartialRequest(second_client, len(BODY)):
            response = third_client.get("/v1/events")
            assert (parse_problem(response), response.headers["retry-after"]) == ((503, "overloaded"), "1")
            assert [third_client.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
        assert first_request.get_response(BODY).status_code == 201
    wait_until(lambda: second_client.get("/v1/events").is_success)
    assert [delivery.key for delivery in ledger.list()] == ["order-1"]


def test_body_memory_is_limited_separately_for_api_and_signed_endpoints(ledger, start_server):
    make_client = start_server(ledger, limits=Limits(held_bytes=4000))
    api, anonymous_client = make_client("send"), make_client()

    def send_large_body():
        return api.post(SEND_PATH, json=make_notification("large", body="x" * 3500))

    with PartialRequest(anonymous_client, 1000, "/receipts/email", b" " * 900):
        assert parse_problem(anonymous_client.post("/receipts/email", content=b" " * 200)) == (503, "overloaded")
        assert send_large_body().status_code == 201
    with PartialRequest(api, 3000, body_prefix=b" " * 2000):
        assert parse_problem(send_large_body()) == (503, "overloaded")
    wait_until(lambda: send_large_body().is_success)


def test_stalled_body_times_out_with_408(ledger, start_server):
    client = start_server(ledger, limits=Limits(body_seconds=0.1))("send")
    with PartialRequest(client, 100, body_prefix=b"{") as request:
        assert parse_problem(request.get_response()) == (408, "slow-body")


def test_oversized_headers_close_connection(api):
    sent_bytes = 0
    with socket.create_connection((api.base_url.host, api.base_url.port), timeout=60) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nx-long: ")
        with suppress(ConnectionError):
            while sent_bytes < 64 * 2**20:
                sent_bytes += connection.send(b"x" * 65536)
    assert sent_bytes < 64 * 2**20
    assert api.get("/healthz").status_code == 200
