import subprocess
import sys
from pathlib import Path

import pytest

from sendbook import Outcome, keygen
from tests.web.helpers import make_notification

SCHEMATHESIS_CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# Existing keys and channels, so that generated requests get further than a 404.
SCHEMATHESIS_CONFIG = """
[dictionaries.ids]
values = ["sent", "dead", "waiting"]
[dictionaries.channels]
values = ["email"]
[parameters]
"path.id" = { dictionary = "ids", probability = 0.6 }
"path.channel" = { dictionary = "channels", probability = 0.6 }
"body.channel" = { dictionary = "channels", probability = 0.8 }
"""


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_or_schema_violation(open_ledger, provider, start_server, tmp_path):
    keygen(tmp_path / "k")
    ledger = open_ledger({"checkpoints": {"key": str(tmp_path / "k")}}, channels={"email": provider.make_channel()})
    provider.script_outcomes("dead", Outcome.content_rejected("too-long"))
    ledger.send_many([make_notification("sent"), make_notification("dead")])
    ledger.work(drain=True)
    ledger.send(make_notification("waiting"))
    api = start_server(ledger)("admin")
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS_CONFIG)
    result = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run", str(api.base_url.join("/openapi.json"))),
            *("--header", f"Authorization: {api.headers['authorization']}", "--checks", SCHEMATHESIS_CHECKS),
            *("--phases", "coverage,fuzzing", "--max-examples", "30", "--seed", "1", "--max-redirects", "0"),
            *("--generation-database", "none", "--suppress-health-check", "all", "--request-timeout", "60"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert any(event.type == "recipient-suppressed" for event in ledger.events())
