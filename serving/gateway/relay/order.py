"""What a request asks for, and the few changes that its body needs on the way to an engine."""

import msgspec

from serving.gateway.api.editing import form_with_model, query_with_model, with_fields
from serving.gateway.api.routes import CHAT, COMPLETIONS, Route
from serving.gateway.api.scanner import Fields, is_true, name_field
from serving.gateway.api.unasked import ASK_FOR_USAGE, options_with_usage
from serving.gateway.fleet.pool import Pool
from serving.gateway.relay.call import Call
from serving.gateway.relay.uploads import Upload


class Order(msgspec.Struct, gc=False):
    model: str | None = None
    streamed: bool = False
    hides_usage: bool = False
    _replaced: dict[str, bytes] = {}
    _added: dict[str, bytes] = {}

    def read(self, route: Route, fields: Fields) -> None:
        self.model, self.streamed = name_field(fields, "model"), is_true(fields, "stream")
        if self.streamed and (route is CHAT or route is COMPLETIONS):
            if (options := fields.get("stream_options")) is None:
                self._added["stream_options"] = ASK_FOR_USAGE
            elif changed := options_with_usage(options):
                self._replaced["stream_options"] = changed
            self.hides_usage = bool(self._added or self._replaced)
        # On the other routes, the gateway's header outranks this field.
        if route.pools and "priority" in fields:
            self._replaced["priority"] = b"0"

    def address(self, pool: Pool, call: Call, upload: Upload | None = None) -> None:
        """Make the request fit for this pool's engines."""
        renamed = self.model and self.model != pool.name and not pool.engines_know(self.model)
        if renamed:
            self.model = pool.name
        if upload is None or not call.route or not call.route.body:
            if renamed:
                call.query = query_with_model(call.query, pool.name)
        elif call.route.body == "multipart":
            if renamed:
                upload.replace(form_with_model(upload.body, call.headers[b"content-type"], pool.name))
        elif renamed or self._replaced or self._added:
            name = {"model": msgspec.json.encode(pool.name)} if renamed else {}
            upload.replace(with_fields(upload.body, self._replaced | name, self._added))
            self._replaced, self._added = {}, {}
