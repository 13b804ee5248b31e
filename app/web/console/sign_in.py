"""The handlers for sign-in, with a one-time link or an API key, and for sign-out."""

from starlette.responses import RedirectResponse, Response

from sendbook.web.console.context import RequestContext
from sendbook.web.console.cookies import SessionCookie


def render_sign_in(context: RequestContext) -> Response:
    """Return the sign-in form. Only its POST consumes a link's token, so that a chat's link preview cannot."""
    return _render_form(context, 200, token=context.params.get("token"), error=None)


def start_session(context: RequestContext) -> Response:
    sessions, token = context.sessions, context.params.get("token")
    principal = sessions.create_from_link(token) if token else sessions.create_from_key(context.params.get("key", ""))
    if principal is None:
        error = "That link has been used or has expired." if token else "That key is unknown, expired or revoked."
        return _render_form(context, 403, token=None, error=error)
    if not principal.has_scope("read"):
        sessions.end_session(principal.id)
        return _render_form(context, 403, token=None, error="The console takes a key with the read scope.")
    next_url, home_url = context.params.get("next", ""), context.build_url("/")
    # Only console URLs are accepted, to prevent an open redirect.
    response = RedirectResponse(next_url if next_url.startswith(home_url) else home_url, 303)
    context.cookies.set_cookie(response, SessionCookie.with_new_token(principal.id))
    return response


def end_session(context: RequestContext) -> Response:
    if context.session and context.session.principal_id:
        context.sessions.end_session(context.session.principal_id)
    response = context.redirect_to("/sign-in", "You are signed out.", "info")
    context.cookies.set_cookie(response, SessionCookie.with_new_token())
    return response


def _render_form(context: RequestContext, status: int, *, token: str | None, error: str | None) -> Response:
    context.session = context.session or SessionCookie.with_new_token()
    response = context.render_template("sign_in.html", status, token=token, error=error)
    context.cookies.set_cookie(response, context.session)
    return response
