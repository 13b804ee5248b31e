import base64
import json
from urllib.parse import quote, quote_plus

import pytest
from pydantic import BaseModel, SecretStr

from sendbook.channels import Channel, Webhook
from sendbook.channels.redaction import redact_secrets

SECRET = 'p@ss/w"ö rd+42?x'


class Credentials(BaseModel):
    password: SecretStr


class NestedSecretsChannel(Channel):
    logins: dict[str, list[Credentials]]


CHANNEL = NestedSecretsChannel(logins={"main": [{"password": SECRET}, {"password": ""}]})


@pytest.mark.parametrize(
    "encoded",
    [
        SECRET,
        quote(SECRET, safe=""),
        quote_plus(SECRET),
        json.dumps(SECRET)[1:-1],
        repr(SECRET.encode())[2:-1],
        SECRET.encode().hex(),
        base64.b64encode(SECRET.encode()).decode(),
    ],
)
def test_nested_secret_is_redacted_in_common_encodings(encoded):
    assert redact_secrets(CHANNEL, f"refused {encoded} today") == "refused [redacted] today"


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_secret_is_redacted_from_basic_authentication(user):
    header = base64.b64encode(f"{user}:{SECRET}".encode()).decode()
    before, after = redact_secrets(CHANNEL, header).split("[redacted]")
    assert len(before) <= 8 and len(after) <= 4


def test_url_is_reduced_to_scheme_and_host():
    text = (
        'POST https://me:p@ss@a.test:8443/hooks/T0K?k=v#f failed, see "http://b.test" or {"u":"https:\\/\\/c.test\\/k"}'
    )
    assert redact_secrets(Channel(), text) == (
        'POST https://a.test:8443/[redacted] failed, see "http://b.test" or {"u":"https:\\/\\/c.test/[redacted]"}'
    )


def test_components_of_a_secret_are_redacted():
    channel = Webhook(
        url="https://u:pw1@hooks.example.test/in/T0KENT0KEN", headers={"Authorization": "Bearer abcd1234"}
    )
    text = "hooks.example.test: cannot POST /in/T0KENT0KEN with abcd1234 or pw1"
    expected = "hooks.example.test: cannot POST /in/[redacted] with [redacted] or [redacted]"
    assert redact_secrets(channel, text) == expected


def test_short_secret_is_redacted_only_as_a_whole_word():
    channel = Webhook(url="https://hooks.example.test", headers={"X-Version": "1"})
    assert redact_secrets(channel, "error 4017 in version 1") == "error 4017 in version [redacted]"
