"""Access tokens for a Google service account."""

import asyncio
import json
import time
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from pydantic import ConfigDict, SecretStr, StringConstraints, field_validator, model_validator

from sendbook.channels.http import BaseUrl, HttpClient
from sendbook.channels.settings import Settings
from sendbook.ledger.domain.outcome import RETRYABLE_OUTCOMES, Outcome, OutcomeKind

_TOKEN_TTL_SECONDS = 3600
_REFRESH_FRACTION = 0.9


def _load_private_key(pem: SecretStr) -> RSAPrivateKey:
    try:
        key = load_pem_private_key(pem.get_secret_value().encode(), password=None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, RSAPrivateKey):
        raise ValueError("must be an RSA key in PEM")
    return key


class ServiceAccount(Settings):
    """The key file that Google issues, given as its path, its text or its fields."""

    model_config = ConfigDict(extra="ignore")

    project_id: Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9.:-]*$")]
    client_email: str
    private_key: SecretStr
    private_key_id: str | None = None
    token_uri: BaseUrl

    @model_validator(mode="before")
    @classmethod
    def _load_key_file(cls, value: Any) -> Any:
        if not isinstance(value, str | Path):
            return value
        try:
            return json.loads(str(value) if str(value).lstrip().startswith("{") else Path(value).read_bytes())
        except OSError, ValueError:
            raise ValueError("must be a service account's key in JSON, or the path of a readable file of it") from None

    @field_validator("private_key")
    @classmethod
    def _check_key(cls, pem: SecretStr) -> SecretStr:
        _load_private_key(pem)
        return pem


class GoogleTokenProvider:
    """Caches one access token. Concurrent sends that need a new one share a single token request."""

    def __init__(self, account: ServiceAccount, scope: str, client: HttpClient, timeout_seconds: float) -> None:
        self._account = account
        self._scope = scope
        self._client = client
        self._timeout_seconds = timeout_seconds
        self._signing_key = jwt.Key.load(_load_private_key(account.private_key), "RS256")
        self._token = ""
        self._refresh_at_seconds = 0.0
        self._fetch_task: asyncio.Task[str | Outcome] | None = None

    async def get_token(self) -> str | Outcome:
        """Return the access token, or a failure outcome. That is never uncertain, because no message was sent."""
        if time.time() < self._refresh_at_seconds:
            return self._token
        if self._fetch_task is None or self._fetch_task.done():
            self._fetch_task = asyncio.create_task(self._fetch_token())
        return await asyncio.shield(self._fetch_task)

    def invalidate_token(self, token: str) -> None:
        if token == self._token:
            self._refresh_at_seconds = 0

    async def _fetch_token(self) -> str | Outcome:
        account, now_seconds = self._account, int(time.time())
        claims = {
            "iss": account.client_email,
            "aud": account.token_uri,
            "scope": self._scope,
            "iat": now_seconds,
            "exp": now_seconds + _TOKEN_TTL_SECONDS,
        }
        jwt_headers = {"kid": account.private_key_id} if account.private_key_id else None
        assertion = jwt.encode(claims, self._signing_key, "RS256", jwt_headers)
        form = urlencode({"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": assertion})
        headers = {"content-type": "application/x-www-form-urlencoded"}
        response = await self._client.request("POST", account.token_uri, headers, form.encode(), self._timeout_seconds)
        if isinstance(response, Outcome):
            kind = response.kind if response.kind in RETRYABLE_OUTCOMES else OutcomeKind.TRANSIENT
            return Outcome(kind, f"login-{response.code}", response.detail)
        response_json = response.json()
        token, ttl_seconds = response_json.get("access_token"), response_json.get("expires_in")
        if response.ok and token and isinstance(token, str):
            self._token = token
            ttl_seconds = ttl_seconds if isinstance(ttl_seconds, int) else _TOKEN_TTL_SECONDS
            self._refresh_at_seconds = now_seconds + ttl_seconds * _REFRESH_FRACTION
            return token
        is_rejected = 300 <= response.status < 500 and response.status not in (408, 429)
        error = response_json.get("error_description") or response_json.get("error") or "no token"
        reason = str(error).replace(assertion, "")
        kind = OutcomeKind.CHANNEL_FAULT if is_rejected else OutcomeKind.TRANSIENT
        return response.outcome(kind, f"login-http-{response.status}", f"Google's login failed: {reason}")
