"""The request contexts that console handlers and templates receive."""

from typing import Any
from urllib.parse import quote, urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from sendbook.auth import KeyScope, Principal
from sendbook.client import Ledger
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.projections.queries.holds import Hold
from sendbook.web.confinement import confine_ledger
from sendbook.web.console.cookies import Notice, SignedCookies
from sendbook.web.console.sessions import Sessions
from sendbook.web.console.status_explanations import Severity
from sendbook.web.console.templating import TEMPLATES
from sendbook.web.masking import mask_address, mask_identifier


class RequestContext:
    """One console request. `params` holds the query of a GET or the form of a POST, without blank fields."""

    def __init__(self, request: Request, ledger: Ledger, params: dict[str, str]) -> None:
        self.request = request
        self.ledger = ledger
        self.params = params
        self.base_path = quote(request.scope["root_path"])
        self.path = request.scope["path"].removeprefix(request.scope["root_path"])
        self.sessions = Sessions(ledger)
        self.cookies = SignedCookies(request, self.sessions.cookie_key, self.base_path)
        self.session = self.cookies.get_session()

    def build_url(self, path: str, /, **query: object) -> str:
        """Return the URL of a console `path`. It has no scheme or host, so it is valid behind any proxy."""
        query = {name: value for name, value in query.items() if value is not None}
        return f"{self.base_path}{quote(path)}{'?' if query else ''}{urlencode(query)}"

    def render_template(self, template_name: str, status: int = 200, /, **variables: object) -> Response:
        """Return a page. It displays the pending notice, if any, and deletes the notice cookie."""
        notice = self.cookies.get_notice()
        template = TEMPLATES.get_template(template_name)
        html = template.render(context=self, base_path=self.base_path, notice=notice, **variables)
        response = HTMLResponse(html, status)
        if notice:
            self.cookies.delete_notice(response)
        return response

    def redirect_to(self, path: str, notice: str | None = None, severity: Severity = "success") -> Response:
        """Return a 303 to `path`. The next page that is rendered displays `notice`."""
        response = RedirectResponse(self.build_url(path), 303)
        if notice:
            self.cookies.set_cookie(response, Notice(notice, severity))
        return response


class AuthenticatedContext(RequestContext):
    """A request with a valid session. Handlers must restrict every ledger call to `tenant`."""

    def __init__(self, context: RequestContext, principal: Principal) -> None:
        super().__init__(context.request, context.ledger, context.params)
        self.ledger = confine_ledger(context.ledger, principal)
        self.principal = principal
        self.has_scope = principal.has_scope
        self.actor = principal.name
        self.tenant = principal.tenant
        self.can_read_content = principal.reads_content

    def require_scope(self, scope: KeyScope) -> None:
        if not self.has_scope(scope):
            raise HTTPException(403, f"This takes a key with the {scope} scope, and yours doesn't have it.")

    def require_whole_ledger(self) -> None:
        """Raise a 403 if the principal is restricted to a tenant."""
        if self.tenant:
            raise HTTPException(403, "This concerns every tenant, and your key is bound to one.")

    def resolve_tenant(self) -> str | None:
        """Return the principal's tenant, or the `tenant` parameter if it has none. Raise a 403 if they differ."""
        if self.params.get("tenant") not in (None, self.tenant):
            self.require_whole_ledger()
        return self.tenant or self.params.get("tenant")

    @property
    def audit_info(self) -> dict[str, Any]:
        """The `actor` and `reason` arguments for a ledger command."""
        return {"actor": self.actor, "reason": self.params.get("reason")}

    def get_params(self, *names: str) -> dict[str, Any]:
        """Return the parameters in `names` that the request has."""
        return {name: self.params[name] for name in names if name in self.params}

    def require_params(self, *names: str) -> dict[str, Any]:
        """Return the parameters in `names`. Raise InvalidInput if one is missing."""
        if missing_names := [name for name in names if name not in self.params]:
            raise InvalidInput(f"{missing_names[0]}: is required.")
        return self.get_params(*names)

    def list_holds(self) -> list[Hold]:
        return self.ledger.holds(tenant=self.tenant, masked=not self.can_read_content)

    def format_address(self, address: str) -> str | None:
        """Return `address`, masked unless the principal has the content scope."""
        return address if self.can_read_content else mask_address(address)

    def format_identifier(self, identifier: str | None) -> str | None:
        """Return a key or a ref. Any address in it is masked unless the principal has the content scope."""
        return identifier if self.can_read_content else mask_identifier(identifier)

    def build_page_url(self, after: int | None) -> str:
        """Return the URL of this request with the cursor `after`."""
        return self.build_url(self.path, **{**self.params, "after": after})
