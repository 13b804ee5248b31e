import csv
import io
from pathlib import Path

from tests.audit.helpers import edit_event, rebuild_derived_data, send_email, sqlite_only


def test_cli_signs_verifies_proves_and_detects_tampering(populated_ledger, run_cli):
    public_key = run_cli("keygen").out.strip()
    assert Path("sendbook.key").stat().st_mode & 0o077 == 0
    assert "Not covered: a consistent rewrite" in run_cli("verify").out
    Path("trusted").write_text(run_cli("checkpoint").out, "utf-8")
    assert run_cli("checkpoint --latest --json").json["note"] == Path("trusted").read_text("utf-8")
    send_email(populated_ledger, "since")
    verified = run_cli("verify --checkpoint trusted")
    assert (verified.status, "Not covered: the 1 event after it" in verified.out) == (0, True)
    assert run_cli("prove ann --content -o ann.json --json").json["events"] == len(populated_ledger.history("ann"))
    Path("sendbook.key").unlink()
    checked = run_cli("check-proof ann.json --db nowhere.db --public-key", public_key)
    assert checked.status == 0
    assert all(text in checked.out for text in ("ann@example.com", "Dear ann", "there are no others"))
    edit_event(populated_ledger, 1, b'"email"', b'"other"')
    rebuild_derived_data(populated_ledger)
    failed = run_cli("verify --checkpoint trusted --json")
    assert (failed.status, failed.json["ok"], failed.json["problems"][0]["check"]) == (1, False, "checkpoint")


@sqlite_only
def test_prove_writes_to_file_named_by_id_or_to_stdout(populated_ledger, run_cli, public_key):
    id = populated_ledger.status("bob").id
    assert f"{id}.proof.json" in run_cli("prove bob").out
    assert Path(f"{id}.proof.json").read_text() == run_cli("prove bob -o -").out
    assert run_cli(f"check-proof {id}.proof.json --json").json["id"] == id


@sqlite_only
def test_keygen_uses_configured_path_and_never_overwrites(run_cli):
    Path("sendbook.toml").write_text('[checkpoints]\nkey = "audit.key"')
    assert run_cli("keygen --name example.com/mail --json").json["public_key"].startswith("example.com/mail+")
    key = Path("audit.key").read_text()
    assert "never overwritten" in run_cli("keygen").get_error_line()
    assert (Path("audit.key").read_text(), Path("sendbook.db").exists()) == (key, False)


@sqlite_only
def test_corrupt_file_gives_one_line_error_without_secret(ledger, run_cli, public_key):
    send_email(ledger, "ann")
    note, key = ledger.checkpoint().note.encode(), Path("sendbook.key").read_bytes()
    for command, raw, cause in [
        ("verify --checkpoint", note.replace(b"\n1\n", b"\n2\n"), "changed after signing"),
        ("verify --checkpoint", note[:-30], "damaged"),
        ("verify --checkpoint", note.replace(b"\n", b"\r\n"), "Windows line ends"),
        ("verify --checkpoint", b"", "damaged"),
        ("verify --checkpoint", b"\xff\xfe", "not UTF-8"),
        ("verify --checkpoint", b"x" * 2**21, "over the limit of 1 MiB"),
        ("checkpoint --key", key[:-9], "signing key is damaged"),
        ("checkpoint --key", public_key.encode(), "A public key can't sign"),
        ("prove ann --key", b"", "not a signing key"),
        ("verify --checkpoint x --public-key", key, "Keep it secret"),
        ("check-proof", b"{}", "the proof is damaged"),
    ]:
        Path("input").write_bytes(raw)
        line = run_cli(f"{command} input").get_error_line()
        assert line.startswith("input: ") and cause in line
        assert key.decode()[-40:-10] not in line
    assert "No such file" in run_cli("verify --checkpoint missing").get_error_line()


@sqlite_only
def test_missing_key_checkpoint_or_ledger_error_names_remedy(ledger, run_cli):
    send_email(ledger, "ann")
    assert "sendbook keygen" in run_cli("checkpoint").get_error_line()
    assert "sendbook checkpoint" in run_cli("checkpoint --latest").get_error_line()
    assert "no signing key here" in run_cli("prove ann").get_error_line()
    assert "Give the public key" in run_cli("verify --checkpoint trusted").get_error_line()
    for command in ("verify", "export", "copy copy.db"):
        assert "there is no ledger" in run_cli(f"{command} --db absent.db").get_error_line()
    assert not Path("absent.db").exists() and not Path("copy.db").exists()


@sqlite_only
def test_export_writes_rows_and_totals_separately(populated_ledger, run_cli):
    rows = run_cli("export")
    assert [row["key"] for row in csv.DictReader(io.StringIO(rows.out))][:2] == ["ann", "bob"]
    assert rows.err.startswith("8 deliveries: ")
    assert [line["key"] for line in run_cli("export --json --tenant acme").lines] == ["dan"]
    totals = populated_ledger.totals().model_dump()
    assert run_cli("export --totals --json").json == run_cli("export -o all.csv --json").json == totals
    assert Path("all.csv").read_bytes() == rows.out.encode()
    assert "email" in run_cli("export --totals").out
    assert "--totals" in run_cli("export --totals -o x").get_error_line(2)


@sqlite_only
def test_copy_reports_that_target_is_paused(populated_ledger, run_cli):
    assert "The copy is paused, with 2 open deliveries." in run_cli("copy copy.db").out
    assert "isn't empty" in run_cli("copy copy.db").get_error_line()
    assert run_cli("copy second.db --json").json["root"] == run_cli("verify --json").json["root"]
    assert run_cli("verify --db copy.db").status == 0
