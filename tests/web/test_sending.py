import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.internals import get_store
from tests.support.waiting import wait_until
from tests.web.helpers import NOTIFICATION, SEND_PATH, make_notification, parse_problem, sqlite_only


def test_send_returns_201_then_200_for_duplicate_and_409_for_conflict(api, open_ledger):
    first_response = api.post(SEND_PATH, json=NOTIFICATION)
    id = open_ledger().status("order-1").id
    assert (first_response.status_code, first_response.json()) == (201, {"id": id, "duplicate": False})
    duplicate_response = api.post(SEND_PATH, json=NOTIFICATION)
    assert (duplicate_response.status_code, duplicate_response.json()) == (200, {"id": id, "duplicate": True})
    conflict_response = api.post(SEND_PATH, json={**NOTIFICATION, "body": "Something else."})
    assert (parse_problem(conflict_response), conflict_response.json()["id"]) == ((409, "conflict"), id)


@sqlite_only
def test_idempotency_key_header_supplies_key_and_must_match_body(api, ledger):
    body_without_key = {name: value for name, value in NOTIFICATION.items() if name != "key"}
    for header_value, expected_status in [("ordre-é", 201), ('"ordre-é"', 200)]:
        response = api.post(SEND_PATH, json=body_without_key, headers={"Idempotency-Key": header_value.encode()})
        assert response.status_code == expected_status
    assert api.post(SEND_PATH, json=body_without_key).json()["detail"] == "key: is required."
    for body in (NOTIFICATION, [NOTIFICATION]):
        response = api.post(SEND_PATH, json=body, headers={"Idempotency-Key": "other"})
        assert parse_problem(response) == (422, "invalid-input")
    assert [delivery.key for delivery in ledger.list()] == ["ordre-é"]


def test_batch_returns_2xx_only_if_every_row_is_accepted(api, ledger):
    batch_response = api.post(SEND_PATH, json=[make_notification("a"), make_notification("b"), make_notification("a")])
    assert batch_response.status_code == 201
    assert (batch_response.json()["recorded"], batch_response.json()["duplicates"]) == (2, 1)
    assert [row["id"] for row in batch_response.json()["results"]] == [ledger.status(key).id for key in "aba"]

    rows = [
        make_notification("a", body="Other."),
        make_notification("c"),
        7,
        make_notification("d", channel="emial"),
        make_notification("b"),
    ]
    partial_response = api.post(SEND_PATH, json=rows)
    assert parse_problem(partial_response) == (422, "partly-refused")
    row_results = [row.get("code", row.get("duplicate")) for row in partial_response.json()["results"]]
    assert row_results == ["conflict", False, "invalid-input", "invalid-input", True]
    oversized_batch = [make_notification(str(index)) for index in range(1001)]
    assert "limit of 1,000" in api.post(SEND_PATH, json=oversized_batch).json()["detail"]
    assert [delivery.key for delivery in ledger.list()] == ["a", "b", "c"]


@sqlite_only
@pytest.mark.slow
def test_maximum_size_attachment_is_accepted_and_delivered(ledger, start_server, provider):
    content = bytes(range(256)) * (25 * 4096 - 1)
    attachment = {"filename": "scan.bin", "content": base64.b64encode(content).decode()}
    client = start_server(ledger, work=True)("send")
    assert client.post(SEND_PATH, json=make_notification("big", attachments=[attachment])).status_code == 201
    [message] = wait_until(lambda: provider.messages)
    assert message.attachments[0].content == content


def test_concurrent_sends_share_group_commit(api, ledger, monkeypatch):
    append_write_set, append_sizes = get_store(ledger).recorder.append_write_set, []

    def append_after_all_requests_arrive(write_set):
        if not append_sizes:
            wait_until(lambda: "in_progress 21.0" in api.get("/metrics").text)
        append_sizes.append(len(write_set.events))
        return append_write_set(write_set)

    monkeypatch.setattr(get_store(ledger).recorder, "append_write_set", append_after_all_requests_arrive)
    with ThreadPoolExecutor(20) as executor:
        statuses = list(
            executor.map(lambda index: api.post(SEND_PATH, json=make_notification(f"k{index}")).status_code, range(20))
        )
    assert (statuses, sum(append_sizes)) == ([201] * 20, 20)
    assert len(append_sizes) <= 3
