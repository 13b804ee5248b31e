"""The export of a data subject, and the CLI commands `person` and `erase`."""

import json

from sendbook.cli import main
from tests.support.raw_database import insert_into_inbox

ANN, BOB = "ann@example.test", "bob@example.test"
TARGETS = [{"channel": "email", "to": ANN}, {"channel": "email", "to": BOB}]


def test_export_contains_all_subject_data_and_no_other_targets(ledger, db, capsys):
    ledger.send(key="k", targets=TARGETS, subject="Hello", attachments=[{"filename": "a.bin", "content": b"\xff\0"}])
    ledger.work(drain=True)
    ledger.suppress(ANN, reason="asked by phone")
    ledger.receipt(kind="bounced", to=ANN, detail="mailbox full")
    insert_into_inbox(db, json.dumps({"key": "later", "targets": TARGETS, "body": "Soon"}))

    assert main(["person", "--to", ANN.upper(), "--db", db]) == 0

    output = capsys.readouterr().out
    records = {record["type"]: record for record in map(json.loads, output.splitlines())}
    delivery = records["delivery"]
    assert (delivery["delivery"]["to"], delivery["history"][-1]["type"]) == (ANN, "acknowledged")
    assert (delivery["message"]["subject"], delivery["message"]["attachments"][0]["content"]) == ("Hello", "/wA=")
    assert records["suppression"]["suppression"]["reason"] == "asked by phone"
    assert records["unmatched-receipt"]["receipt"]["detail"] == "mailbox full"
    assert records["inbox-row"]["notification"] == {"key": "later", "targets": TARGETS[:1], "body": "Soon"}
    assert BOB not in output


def test_export_after_erasure_contains_only_suppressions(ledger):
    ledger.send(key="k", targets=TARGETS, body="x")
    ledger.suppress(ANN)
    ledger.erase(ANN)
    assert [(record.type, record.suppression.to) for record in ledger.person(ANN)] == [("suppression", None)]


def test_erase_command_requires_yes_option(ledger, db, capsys):
    id = ledger.send(key="k", channel="email", to=ANN, body="x").id
    command = ["erase", "--to", ANN, "--to", "+15550100000", "--db", db]
    assert (main(command), main([*command, "--dry-run"])) == (1, 0)
    output = capsys.readouterr()
    assert "erases 1 delivery" in output.err and "--yes" in output.err and "Would erase 1 delivery" in output.out
    assert not ledger.status(id).erased
    assert main([*command, "--yes", "--json"]) == 0
    assert (json.loads(capsys.readouterr().out)["cancelled"], ledger.status(id).erased) == (1, True)


def test_erase_command_fails_for_missing_database_and_creates_no_file(tmp_path):
    assert main(["erase", "--to", ANN, "--yes", "--db", str(tmp_path / "typo.db")]) == 1
    assert not list(tmp_path.iterdir())
