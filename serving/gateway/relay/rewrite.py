"""Reads what a request asks for, and makes the few changes that it needs on the way to an engine."""

from hashlib import sha256

import msgspec

from serving.gateway.api import values
from serving.gateway.api.demand import Demand, read_demand
from serving.gateway.api.errors import ApiError
from serving.gateway.api.form import Form, query_with_model
from serving.gateway.api.json_body import JsonBody, name_field
from serving.gateway.api.prompts import has_media_uuid
from serving.gateway.api.routes import CHAT, COMPLETIONS, Route
from serving.gateway.api.stream_usage import options_with_usage
from serving.gateway.fleet.pool import Pool
from serving.gateway.relay.request import RequestContext
from serving.gateway.wire.upstream_connection import Pieces


class Payload(msgspec.Struct, gc=False):
    """A request's model, demand and body. `discard` frees the body, which a stream outlives."""

    model: str | None
    demand: Demand
    json: JsonBody | None = None
    form: Form | None = None
    original: bytearray | Pieces = ()
    """What stays the same when a client sends the request again."""
    changes: dict[str, bytes] = {}
    _scoped: bool = False
    _renamed: bool = False
    _media_uuid: bool | None = None

    @property
    def hides_usage(self) -> bool:
        return "stream_options" in self.changes

    def shares_media(self) -> bool:
        """Whether an engine that is not metered would let it reach another key's cached media."""
        if self._media_uuid is None:
            self._media_uuid = bool(self._scoped and self.json and has_media_uuid(self.json.fields))
        return self._media_uuid

    def set_model(self, pool: Pool, request: RequestContext) -> None:
        """Name the model as this pool's engines do."""
        if self.model and self.model != pool.name and not pool.engines_may_serve(self.model):
            self.model, self._renamed = pool.name, True
            if self.json:
                self.changes["model"] = msgspec.json.encode(pool.name)
            elif not self.form:
                request.query = query_with_model(request.query, pool.name)

    def body(self, *, metered: bool, max_tokens: int | None, context: int | None) -> Pieces:
        """For one engine. One that is metered separates media and enforces `max_tokens` by itself."""
        if not self.json:
            return self.form.edited(self.model if self._renamed else None) if self.form else ()
        if metered:
            return self.json.edited(self.changes)
        if self.shares_media():
            message = "This model's engine cannot keep one key's media from another's. Send media without 'uuid'."
            raise ApiError(400, "invalid_body", message)
        demand = self.demand
        # vLLM rejects a limit that does not fit beside the prompt. The context then limits the reply nearly as well.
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
    demand, changes = read_demand(route, fields, raw), {}
    if demand.streamed and (route is CHAT or route is COMPLETIONS) and (options := options_with_usage(fields)):
        changes["stream_options"] = options
    # On the other routes, the gateway's header outranks this field.
    if route.pools and "priority" in fields:
        changes["priority"] = b"0"
    if scoped := bool(cache_scope) and (route.generates or route.pools):
        changes["cache_salt"] = _cache_salt(cache_scope, values.string(fields, "cache_salt"))
    return Payload(name_field(fields, "model"), demand, body, None, raw, changes, scoped)


def _cache_salt(scope: bytes, given: str | None) -> bytes:
    """A client's salt names a part of its own scope. All scopes have one length, so no salt can lead out of one."""
    return b'"%b"' % (sha256(scope + given.encode(errors="surrogatepass")).hexdigest().encode() if given else scope)
