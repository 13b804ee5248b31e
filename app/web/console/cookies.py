"""The console's two signed cookies: the session, and a notice (a flash message) for the next page."""

import secrets
from hashlib import sha256
from typing import Any, NamedTuple

from itsdangerous import BadData, URLSafeTimedSerializer
from starlette.requests import Request
from starlette.responses import Response

from sendbook.web.console.sessions import SESSION_TTL

_SESSION_COOKIE = "sendbook_session"
_NOTICE_COOKIE = "sendbook_notice"
_MAX_AGE_SECONDS = frozendict({_SESSION_COOKIE: int(SESSION_TTL.total_seconds()), _NOTICE_COOKIE: 60})


class SessionCookie(NamedTuple):
    """Before sign-in, `principal_id` is None, and `csrf_token` protects the sign-in form."""

    principal_id: str | None
    csrf_token: str

    @classmethod
    def with_new_token(cls, principal_id: str | None = None) -> SessionCookie:
        return cls(principal_id, secrets.token_urlsafe(24))


class Notice(NamedTuple):
    text: str
    severity: str


class SignedCookies:
    def __init__(self, request: Request, signing_key: bytes, path: str) -> None:
        self._request = request
        self._path = path
        self._serializer = URLSafeTimedSerializer(signing_key, signer_kwargs={"digest_method": sha256})

    def get_session(self) -> SessionCookie | None:
        fields = self._load_cookie(_SESSION_COOKIE)
        return SessionCookie(*fields) if fields else None

    def get_notice(self) -> Notice | None:
        fields = self._load_cookie(_NOTICE_COOKIE)
        return Notice(*fields) if fields else None

    def set_cookie(self, response: Response, value: SessionCookie | Notice) -> None:
        name = _SESSION_COOKIE if isinstance(value, SessionCookie) else _NOTICE_COOKIE
        # Behind a TLS-terminating proxy, the Origin header may be the only indication of HTTPS.
        origin = self._request.headers.get("origin", "")
        is_https = self._request.scope["scheme"] == "https" or origin.startswith("https:")
        signed_value = self._serializer.dumps(value, salt=name)
        response.set_cookie(
            name, signed_value, _MAX_AGE_SECONDS[name], path=self._path, secure=is_https, httponly=True, samesite="lax"
        )

    def delete_notice(self, response: Response) -> None:
        response.delete_cookie(_NOTICE_COOKIE, path=self._path)

    def _load_cookie(self, name: str) -> Any:
        """Return the cookie's value, or None if it is missing, expired or has an invalid signature."""
        try:
            return self._serializer.loads(self._request.cookies.get(name, ""), _MAX_AGE_SECONDS[name], salt=name)
        except BadData:
            return None
