"""Cross-origin requests from browsers, which are off without --allowed-origins."""

from aiohttp import web
from aiohttp.typedefs import Handler

from ....protocol.settings import Settings

_ALWAYS_ALLOWED = ("", "accept", "accept-language", "content-language", "content-type")
_EXPOSED = "X-Request-Id, X-Stretto-Ignored, X-Stretto-Unenforced, Request-Id, Retry-After"


def enable_cors(app: web.Application, settings: Settings) -> None:
    def allowed(values: list[str], listed: list[str] | None) -> bool:
        known = {value.lower() for value in (["*"] if listed is None else listed)}
        return "*" in known or known.issuperset(value.strip().lower() for value in values)

    def from_allowed_origin(request: web.Request) -> bool:
        origin = request.headers.get("Origin", "")
        return bool(origin) and origin.isascii() and allowed([origin], settings.allowed_origins)

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        """It comes before the check of the API key, since a browser sends none with it."""
        method = request.headers.get("Access-Control-Request-Method")
        if request.method != "OPTIONS" or not method:
            return await handler(request)
        names = request.headers.get("Access-Control-Request-Headers", "")
        needed = [name for name in names.lower().split(",") if name.strip() not in _ALWAYS_ALLOWED]
        for flag, passes in (
            ("origins", from_allowed_origin(request)),
            ("methods", method.isascii() and allowed([method], settings.allowed_methods)),
            ("headers", names.isascii() and allowed(needed, settings.allowed_headers)),
        ):
            if not passes:
                return web.Response(status=400, text=f"--allowed-{flag} does not allow this.")
        granted = {"Allow-Methods": method, "Allow-Headers": names, "Max-Age": "600"}
        return web.Response(headers={f"Access-Control-{k}": v for k, v in granted.items() if v})

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers["Vary"] = "Origin"
        if from_allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED
            if settings.allow_credentials:
                response.headers["Access-Control-Allow-Credentials"] = "true"

    app.middlewares.append(answer_preflight)
    app.on_response_prepare.append(add_headers)
