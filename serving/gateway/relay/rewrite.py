"""Parses a request's body, and applies the edits that it needs before it goes to an engine."""

from hashlib import sha256

import msgspec

from serving.gateway.api import values
from serving.gateway.api.demand import Demand, read_demand
from serving.gateway.api.errors import ApiError, ThreadUnsupportedError
from serving.gateway.api.form import Form, query_with_model
from serving.gateway.api.json_body import JsonBody, name_field
from serving.gateway.api.prompts import has_media_uuid
from serving.gateway.api.routes import CHAT, COMPLETIONS, Route
from serving.gateway.api.stream_usage import options_with_usage
from serving.gateway.fleet.pool import Pool
from serving.gateway.relay.request import RequestContext
from serving.gateway.wire.upstream_connection import Pieces

_NULL = msgspec.Raw(b"null")


class Payload(msgspec.Struct, gc=False):
    """A request's model, token demand and body. `discard` frees the body, which a running stream does not need."""

    model: str | None
    demand: Demand
    json: JsonBody | None = None
    form: Form | None = None
    original: bytearray | Pieces = ()
    """The bytes that are identical when a client resends the request. They identify a poison request."""
    changes: dict[str, bytes] = {}
    _scoped: bool = False
    _renamed: bool = False
    _media_uuid: bool | None = None

    @property
    def hides_usage(self) -> bool:
        return "stream_options" in self.changes

    def shares_media(self) -> bool:
        """Whether the request could reach another key's cached media on an unmetered engine."""
        if self._media_uuid is None:
            self._media_uuid = bool(self._scoped and self.json and has_media_uuid(self.json.fields))
        return self._media_uuid

    def set_model(self, pool: Pool, request: RequestContext) -> None:
        """Replace an alias, or the model that is being fallen back from, by a name that this pool's engines serve."""
        if self.model and self.model != pool.name and not pool.engines_may_serve(self.model):
            self.model, self._renamed = pool.name, True
            if self.json:
                self.changes["model"] = msgspec.json.encode(pool.name)
            elif not self.form:
                request.query = query_with_model(request.query, pool.name)

    def body(self, *, metered: bool, max_tokens: int | None, context: int | None) -> Pieces:
        """Returns the body to send. A metered engine isolates media and enforces `max_tokens` without further edits."""
        if not self.json:
            return self.form.edited(self.model if self._renamed else None) if self.form else ()
        if metered:
            return self.json.edited(self.changes)
        if self.shares_media():
            message = "This model's engine cannot isolate cached media between keys. Send media without 'uuid'."
            raise ApiError(400, "invalid_body", message)
        demand = self.demand
        # vLLM rejects a limit that exceeds the context left after the prompt. The context is then nearly as tight a
        # limit, so none is added.
        if max_tokens and not (
            demand.max_tokens is None
            and context
            and max_tokens + demand.max_prompt(context) // demand.sequences > context
        ):
            return self.json.edited(self.changes | {demand.max_tokens_field: b"%d" % max_tokens})
        return self.json.edited(self.changes)

    def discard(self) -> None:
        self.json, self.form, self.original = None, None, ()


def read_payload(request: RequestContext, route: Route, raw: bytearray, cache_scope: bytes, limit: float) -> Payload:
    if route.body == "multipart":
        form = Form(raw, request.headers.get(b"content-type", b""))
        return Payload(form.model, Demand(), form=form, original=form.without_boundary())
    request.headers.setdefault(b"content-type", b"application/json")
    body = JsonBody(raw, limit)
    fields = body.fields
    if route.dialect == "anthropic" and fields.get("thread", _NULL) != _NULL:
        raise ThreadUnsupportedError
    demand, changes = read_demand(route, fields, raw), {}
    if demand.streamed and (route is CHAT or route is COMPLETIONS) and (options := options_with_usage(fields)):
        changes["stream_options"] = options
    # On the other routes, the gateway's priority header overrides this field.
    if route.pools and "priority" in fields:
        changes["priority"] = b"0"
    if scoped := bool(cache_scope) and (route.generates or route.pools):
        changes["cache_salt"] = _cache_salt(cache_scope, values.string(fields, "cache_salt"))
    return Payload(name_field(fields, "model"), demand, body, None, raw, changes, scoped)


def _cache_salt(scope: bytes, given: str | None) -> bytes:
    """Combine the key's scope and the client's salt. Scopes have a fixed length, so no salt can reach another scope."""
    return b'"%b"' % (sha256(scope + given.encode(errors="surrogatepass")).hexdigest().encode() if given else scope)
