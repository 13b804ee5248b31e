"""Input that storage could alter or cannot hold, and invalid settings."""

import pytest

from sendbook import ConfigError, InvalidInput, Ledger, NotFound
from tests.support.mails import make_mail, send_and_drain

UNSTORABLE_VALUES = ["a\ud83d", "a\0", "a\r\nb", "a\n", "a\u2028", 10**5000, float("nan"), b"\xff", ["a"]]


def test_unstorable_fields_are_rejected_by_name_before_any_write(ledger, provider):
    fields = ["key", "subject", "tenant", "ref", "category", "kind", "ordering_key", "channel"]
    fields += ["priority", "expires_at"]
    cases = [(name, value) for name in fields for value in UNSTORABLE_VALUES]
    cases += [("data", {"a": value}) for value in ("\ud83d", float("nan"), 10**5000, b"")]
    cases += [("data", {"\ud83d": 1}), ("body", "\ud83d"), ("to", "a\r\nBcc: b@example.com")]
    for name, value in cases:
        with pytest.raises(InvalidInput, match=name) as raised:
            ledger.send({**make_mail("a"), name: value})
        assert str(raised.value).isprintable()
    assert list(ledger.events()) == []
    send_and_drain(ledger, make_mail("next"))
    assert provider.keys == ["next"]


def test_content_with_special_characters_is_sent_unchanged(ledger, provider):
    content = {"subject": "Zoë 🎉", "body": "\0 \r\n\u2028 %s $1 ?", "html": "\n"}
    content["data"] = {"_type_": "datetime", "_data_": [2**200, 0.1, "\0", None], "": {}}
    send_and_drain(ledger, make_mail("'; -- 🎉", to="zoë@example.test", **content))
    [message] = provider.messages
    assert {name: getattr(message, name) for name in content} == content
    assert ledger.status("'; -- 🎉").to == message.to == "zoë@example.test"


def test_commands_and_queries_reject_unstorable_arguments_with_one_line_error(ledger):
    ledger.cancel(ledger.send(make_mail("known")).id)
    events_before = list(ledger.events())
    calls = [ledger.status, ledger.history, ledger.cancel, ledger.retry, ledger.pause, ledger.resume]
    calls += [ledger.unsubscribe, ledger.unmatched_receipts, lambda value: ledger.receipt(kind="delivered", id=value)]
    parameters_by_call = {
        ledger.list: ("status", "tenant", "key", "provider_id", "since", "after", "limit"),
        ledger.stats: ("window", "since", "step", "channel", "tenant"),
        ledger.suppressions: ("tenant", "after", "limit"),
        ledger.dead_letters: ("channel", "tenant"),
        ledger.retry_all: ("per_second", "expires_at", "actor", "cause"),
        lambda **options: ledger.retry("known", **options): ("tenant", "command_key", "actor", "expires_at"),
        lambda **options: ledger.suppress("a", **options): ("tenant", "category", "source", "actor"),
    }
    for call, names in parameters_by_call.items():
        calls += [lambda value, call=call, name=name: call(**{name: value}) for name in names]
    for call in calls:
        for value in UNSTORABLE_VALUES:
            with pytest.raises((InvalidInput, NotFound)) as raised:
                call(value)
            assert str(raised.value).isprintable()
    for call in (ledger.list, ledger.suppressions):
        with pytest.raises(InvalidInput, match="limit"):
            call(limit=2**63)
    assert list(ledger.events()) == events_before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[channels.a", "not valid TOML"),
        ("[channels.a]\ntype = 'webhok'", 'Did you mean "webhook"'),
        ("[channels.a]\ntype = 'webhook'\nrate_limit = 'fast'", 'rate_limit: must be a rate such as "100/s"'),
        ("[channels.a]\ntype = 'webhook'\nrate_limit = 0", "rate_limit"),
        ("[channels.a]\ntype = 'webhook'\nsecret = 'env:NO_SUCH_SECRET'", '"NO_SUCH_SECRET" is not set'),
        ("[channels.a]\ntype = 'webhook'\nretry.max_atempts = 3", 'Did you mean "max_attempts"'),
        ("[channels.a]\ntype = 'webhook'\nretry.max_attempts = 9223372036854775807", "max_attempts"),
        ("[channels.a]\ntype = 'webhook'\nretry.base = 5", "retry.base: must be a duration with a unit"),
        ("[channels.a]\ntype = 'webhook'\nretry = {base = '1h', cap = '1m'}", "cap must not be shorter than base"),
        ("[channels.'a b']\ntype = 'webhook'", "letters, digits"),
        ("[alerts]\nwindow = '5s'", "alerts.window"),
        ("allow_only = 'a@example.com'", "allow_only"),
    ],
)
def test_invalid_settings_raise_one_line_error_before_ledger_is_created(tmp_path, text, message):
    (tmp_path / "sendbook.toml").write_text(text)
    with pytest.raises(ConfigError, match=message) as raised:
        Ledger(tmp_path / "sendbook.db", tmp_path / "sendbook.toml")
    assert str(raised.value).isprintable()
    assert not (tmp_path / "sendbook.db").exists()
