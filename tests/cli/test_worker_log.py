"""The log that `work` writes to stderr."""

from sendbook import Ledger
from sendbook.testing import ScriptedSink
from tests.support.cli import start_command, wait_for_command


def test_worker_log_redacts_messages_from_other_libraries(tmp_path):
    db, config_path = tmp_path / "log.db", tmp_path / "log.toml"
    with ScriptedSink(404) as sink:
        url = f"ntfy://127.0.0.1:{sink.port}/secret-topic?mode=private"
        config_path.write_text(f'[channels.out]\ntype = "apprise"\nurl = "{url}"\nretry = {{ max_attempts = 1 }}')
        with Ledger(db, config_path) as ledger:
            ledger.send(key="k", channel="out", body="Hello")
        log = wait_for_command(start_command("work", "--drain", "--db", db, "--config", config_path)).err
    assert "WARNING withheld" in log
    assert "attempt 1: channel-fault" in log
    assert "secret-topic" not in log
