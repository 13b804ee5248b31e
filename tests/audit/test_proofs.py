import json
from pathlib import Path

import pytest

from sendbook import InvalidInput, Ledger, NotFound, check_proof, keygen
from sendbook.ledger.proofs.report import InconsistentLog, NotCheckpointed
from sendbook.ledger.store.recorder import LogRecorder
from tests.audit.helpers import edit_event, enqueue_emails, populate_ledger, send_email, sqlite_only


def test_proof_matches_history_and_verifies_with_public_key_only(populated_ledger, public_key):
    enqueue_emails(populated_ledger, 600)
    populated_ledger.checkpoint()
    for key in ("ann", "both", "bulk-599"):
        checked = check_proof(populated_ledger.prove(key).model_dump_json(), public_key)
        assert [(event.position, event.type, event.at) for event in checked.events] == [
            (line.position, line.type, line.at) for line in populated_ledger.history(key)
        ]
    assert "does not show that there are no others" in checked.statement


@sqlite_only
def test_proof_omits_other_deliveries_and_includes_content_only_on_request(populated_ledger, public_key):
    eve, fay = populated_ledger.deliveries("both")
    without_content = populated_ledger.prove(eve.id)
    assert (without_content.message, {event.content for event in without_content.events}) == (None, {None})
    with_content = populated_ledger.prove(eve.id, content=True)
    assert not [
        other.id
        for other in populated_ledger.list()
        if other.id != eve.id and other.id in with_content.model_dump_json()
    ]
    checked = check_proof(with_content, public_key)
    assert (checked.key, checked.to, checked.message) == ("both", ["eve@example.com"], "{}\nDear both")
    assert check_proof(populated_ledger.prove(fay.id, content=True), public_key).message == "{}\nDear both"


@sqlite_only
def test_proof_of_erased_delivery_has_no_content(populated_ledger, public_key):
    eve = populated_ledger.deliveries("both")[0]
    populated_ledger.erase("eve@example.com")
    checked = check_proof(populated_ledger.prove(eve.id, content=True), public_key)
    assert (checked.events[-1].type, checked.key, checked.to, checked.message) == ("content-erased", None, [], None)


@sqlite_only
def test_prove_with_tenant_finds_only_that_tenants_deliveries(populated_ledger, public_key):
    assert populated_ledger.prove("dan", tenant="acme").id == populated_ledger.status("dan").id
    with pytest.raises(NotFound):
        populated_ledger.prove(populated_ledger.status("ann").id, tenant="acme")


@sqlite_only
def test_prove_without_signing_key_requires_covering_checkpoint(populated_ledger):
    with pytest.raises(NotCheckpointed, match="sendbook checkpoint"):
        populated_ledger.prove("ann")
    public_key = keygen("elsewhere.key")
    signed = populated_ledger.checkpoint("elsewhere.key")
    send_email(populated_ledger, "ann")
    populated_ledger.cancel("later")
    assert check_proof(populated_ledger.prove("ann"), public_key).size == signed.size
    with pytest.raises(NotCheckpointed):
        populated_ledger.prove("later")


@sqlite_only
def test_proof_is_signed_with_new_key_after_rotation(populated_ledger, public_key):
    populated_ledger.checkpoint()
    new_public_key = keygen("new.key")
    assert check_proof(populated_ledger.prove("ann", key="new.key"), new_public_key).signed_by == new_public_key


@sqlite_only
def test_proof_from_backup_does_not_prevent_original_from_signing(populated_ledger, public_key):
    populated_ledger.copy("backup.db")
    send_email(populated_ledger, "since")
    with Ledger("backup.db") as backup:
        backup.prove("ann")
    assert populated_ledger.verify(populated_ledger.checkpoint()).ok


@sqlite_only
def test_prove_rejects_edited_log(populated_ledger, public_key):
    populated_ledger.checkpoint()
    edit_event(populated_ledger, 1, b'"email"', b'"other"')
    with pytest.raises(InconsistentLog, match="sendbook verify"):
        populated_ledger.prove("ann")


@sqlite_only
def test_prove_reads_bounded_number_of_events(ledger, public_key, monkeypatch):
    enqueue_emails(ledger, 3000)
    ledger.checkpoint()
    limits, select_page = [], LogRecorder.select_page
    monkeypatch.setattr(
        LogRecorder,
        "select_page",
        lambda recorder, after, limit: limits.append(limit) or select_page(recorder, after, limit),
    )
    assert len(ledger.prove("bulk-1000").events[0].path) == 12
    assert 0 < sum(limits) <= 512


MODIFICATIONS = {
    "data": lambda proof, _: proof["events"][0].update(data=proof["events"][0]["data"].replace("email", "other")),
    "time": lambda proof, _: proof["events"][1].update(at=proof["events"][1]["at"] + 1),
    "type": lambda proof, _: proof["events"][-1].update(type="acknowledged"),
    "position": lambda proof, _: proof["events"][0].update(position=0),
    "huge position": lambda proof, _: proof["events"][0].update(position=2**70),
    "short path": lambda proof, _: proof["events"][0]["path"].pop(),
    "bad base64": lambda proof, _: proof["events"][0]["path"].__setitem__(0, "!"),
    "event omitted": lambda proof, _: proof["events"].pop(2),
    "event twice": lambda proof, _: proof["events"].append(proof["events"][1]),
    "no events": lambda proof, _: proof["events"].clear(),
    "another's event": lambda proof, other: proof["events"].append(other["events"][-1]),
    "another's ID": lambda proof, other: proof.update(id=other["id"]),
    "another's content": lambda proof, other: proof["events"][0].update(content=other["events"][0]["content"]),
    "another's message": lambda proof, other: proof.update(message=other["message"]),
    "checkpoint": lambda proof, _: proof.update(checkpoint=proof["checkpoint"].replace("sendbook/", "sendbook/0")),
    "statement": lambda proof, _: proof.update(statement="It was delivered."),
    "added claim": lambda proof, _: proof.update(status="delivered"),
}


@sqlite_only
def test_modified_proof_is_rejected_with_one_line_error(ledger, provider, clock, public_key):
    populate_ledger(ledger, provider, clock)
    ledger.checkpoint()
    proof_json, other = (ledger.prove(key, content=True).model_dump_json() for key in ("ann", "unwanted"))
    corrupted = {"truncated": proof_json[:-20].encode(), "empty": b"", "binary": b"\xff\x00", "nested": b"[" * 100_000}
    for name, modify in MODIFICATIONS.items():
        proof = json.loads(proof_json)
        modify(proof, json.loads(other))
        corrupted[name] = json.dumps(proof).encode()
    for name, raw in corrupted.items():
        Path(name).write_bytes(raw)
        with pytest.raises(InvalidInput, match=rf"\A{name}: [^\n]+\Z"):
            check_proof(name, public_key)
    with pytest.raises(InvalidInput, match="not by the key"):
        check_proof(proof_json, keygen("other.key"))
