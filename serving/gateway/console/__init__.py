"""The web console at /ui."""

from pathlib import Path

from fastapi import FastAPI, Response

from serving.gateway.api.routes import unknown_route

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_CONSOLE_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def add_console(api: FastAPI) -> None:
    """Serve the console's static files. They hold no data, so they need no key; the requests that they make do."""
    paths = (path for path in Path(__file__).parent.iterdir() if path.suffix in _MEDIA_TYPES)
    files = {path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix]) for path in paths}

    async def page() -> Response:
        return await file("index.html")

    async def file(name: str) -> Response:
        if not name:
            # The page's links are relative, so that it works under a proxy's prefix.
            return Response(status_code=308, headers={"location": "../ui"})
        if name not in files:
            raise unknown_route(f"/ui/{name}")
        return Response(files[name][0], headers=_CONSOLE_HEADERS, media_type=files[name][1])

    api.add_api_route("/ui", page, methods=["GET", "HEAD"])
    api.add_api_route("/ui/{name:path}", file, methods=["GET", "HEAD"])
