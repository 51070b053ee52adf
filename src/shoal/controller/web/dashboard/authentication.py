"""The dashboard's sign-in, cookies and CSRF check, and the security headers of every page."""

import hmac
import time
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from shoal.controller.api.access import TICKET_LIFETIME, Caller, Tokens
from shoal.controller.storage.committer import CANNOT_WRITE, Committer
from shoal.controller.web.dependencies import read_body
from shoal.display.pages import render
from shoal.errors import Forbidden, Unauthenticated

_MAX_FORM_BYTES = 16 << 10
_DISK_FULL = (
    "the controller's disk is full. Once its database cannot be written, starts and endings wait "
    "until there is room."
)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

router = APIRouter()


@dataclass(frozen=True)
class SignedInUser:
    """A user of the dashboard. `proof` is the CSRF token that their forms must send back."""

    caller: Caller
    proof: str


def visitor_of(request: Request) -> SignedInUser | None:
    """Return the user that the request's bearer token or cookie identifies, or None."""
    tokens: Tokens = request.app.state.service.tokens
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    ticket = request.cookies.get(_cookie_name(request), "")
    try:
        if scheme.lower() == "bearer":
            return SignedInUser(tokens.identify(token), "")
        return SignedInUser(tokens.identify_ticket(ticket), tokens.sign(f"form {ticket}"))
    except Unauthenticated:
        return None


async def _require_visitor(request: Request) -> SignedInUser:
    """Return the signed-in user, or raise. For a POST, also check the form's CSRF token."""
    if (visitor := visitor_of(request)) is None:
        raise Unauthenticated("sign in first")
    if request.method == "POST":
        given = (await read_form(request)).get("proof", "")
        if not hmac.compare_digest(given.encode(), visitor.proof.encode()):
            raise Forbidden("that form is out of date. Go back, reload the page, and try again.")
    return visitor


VisitorDep = Annotated[SignedInUser, Depends(_require_visitor)]


def page(request: Request, template: str, status: int = 200, **values: object) -> Response:
    """Render a template as an HTML response, with the security headers."""
    state = request.app.state
    common = {
        "visitor": visitor_of(request),
        "root": state.public.prefix,
        "path": request.url.path,
        "zone": time.strftime("%Z"),
        "warning": _disk_warning(state.service.committer),
    }
    return Response(render(template, **common, **values), status, _HEADERS, "text/html")


def redirect(request: Request, path: str) -> Response:
    """Redirect to one of the dashboard's paths, under the public prefix."""
    return RedirectResponse(request.app.state.public.prefix + path, 303)


def local_path(target: str) -> str:
    """Return the path that a form names, with the one leading slash that keeps it on this site."""
    return "/" + target.lstrip("/\\")  # browsers read \ as /


def redirect_to_sign_in(request: Request) -> Response:
    """Redirect to the sign-in page, which afterwards returns to the page that was asked for."""
    wanted = request.url.path + (f"?{request.url.query}" if request.url.query else "")
    should_return = request.method == "GET" and wanted != "/"
    query = f"?{urlencode({'next': wanted})}" if should_return else ""
    return redirect(request, f"/sign-in{query}")


@router.get("/notices")
async def notices(request: Request, _: VisitorDep) -> Response:
    """Returns an empty page, from which a page that never changes takes its notices."""
    return page(request, "base.html")


@router.get("/sign-in")
async def sign_in_page(request: Request, next: str = "/") -> Response:
    return page(request, "sign_in.html", next=next, refused=False)


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    form = await read_form(request)
    target = local_path(form.get("next", ""))
    try:
        ticket = request.app.state.service.tokens.ticket(form.get("token", "").strip())
    except Unauthenticated:
        return page(request, "sign_in.html", 401, next=target, refused=True)
    response = redirect(request, target)
    response.set_cookie(_cookie_name(request), ticket, TICKET_LIFETIME, **_cookie_options(request))
    return response


@router.post("/sign-out")
async def sign_out(request: Request, _: VisitorDep) -> Response:
    response = redirect(request, "/sign-in")
    response.delete_cookie(_cookie_name(request), **_cookie_options(request))
    return response


def _disk_warning(committer: Committer) -> str:
    if not committer.is_writable:
        return CANNOT_WRITE
    return _DISK_FULL if committer.store.is_disk_full() else ""


def _cookie_name(request: Request) -> str:
    """Return the sign-in cookie's name.

    It includes the port, because browsers share cookies among all of a host's ports.
    """
    return f"shoal-{request.scope['server'][1]}"


def _cookie_options(request: Request) -> dict[str, Any]:
    """Return the sign-in cookie's path and flags.

    A proxy's word that the browser uses https needs no trust: it can only restrict the cookie.
    """
    public, headers = request.app.state.public, request.headers
    is_secure = (
        public.is_https
        or request.url.scheme == "https"
        or headers.get("X-Forwarded-Proto", "").lower().startswith("https")
        or "proto=https" in headers.get("Forwarded", "").lower().replace('"', "")
    )
    return {"path": public.prefix or "/", "httponly": True, "secure": is_secure}


async def read_form(request: Request) -> dict[str, str]:
    """Return the fields of a posted form. The body can be read only once, so they are kept."""
    if not hasattr(request.state, "form"):
        body = await read_body(request, _MAX_FORM_BYTES)
        request.state.form = dict(parse_qsl(body.decode(errors="replace")))
    return dict(request.state.form)
