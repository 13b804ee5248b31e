"""Fallback timeouts and base64 attachments over HTTP."""

from datetime import datetime, timedelta

import pytest

from tests.support.mails import make_mail


def test_target_timeout_sets_fallback_time(api):
    targets = [{"channel": "email", "to": "a@example.com", "timeout": "90s"}, {"channel": "email", "to": "b@b.test"}]
    sent = api.post("/v1/notifications", json={"key": "a", "body": "x", "fallback": True, "targets": targets}).json()
    status = api.get(f"/v1/deliveries/{sent['id']}").json()
    budget = datetime.fromisoformat(status["fallback_at"]) - datetime.fromisoformat(status["recorded_at"])
    assert budget == timedelta(seconds=90)


@pytest.mark.parametrize("is_batch", [False, True])
def test_attachment_content_is_always_base64(api, ledger, is_batch):
    mail = make_mail("a", attachments=[{"filename": "a.txt", "content": "paid"}])
    assert api.post("/v1/notifications", json=[mail] if is_batch else mail).status_code == 201
    assert ledger.message("a").attachments[0].content == b"\xa5\xa8\x9d"
