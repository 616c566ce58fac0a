"""Finds a record among the API servers of one engine, which share a port. Data parallelism starts several."""

import asyncio
import contextlib
import errno
import json
import os
from typing import Generic, Protocol, TypeVar

_Record = TypeVar("_Record", covariant=True)
_MAX_RECORD_BYTES = 2**30


class Records(Protocol[_Record]):
    """One API server's records, which must be JSON values."""

    def __contains__(self, record_id: str, /) -> bool: ...
    async def find(self, record_id: str, wait: float, /) -> _Record | None: ...


class ApiServerPeers(Generic[_Record]):
    def __init__(self, records: Records[_Record], count: int, parent: int | None = None, name: str = "usage") -> None:
        self._records = records
        # Abstract Unix sockets, which leave no file behind.
        self._addresses = [f"\0patchbay-{name}-{parent or os.getppid()}-{rank}" for rank in range(count)]
        self.server: asyncio.Server | None = None

    async def listen(self) -> None:
        """Listen on the first address that no other API server has taken."""
        for address in self._addresses:
            try:
                self.server = await asyncio.start_unix_server(self._handle_query, address)
                return
            except OSError as error:
                if error.errno != errno.EADDRINUSE or address == self._addresses[-1]:
                    raise

    async def find(self, record_id: str, wait: float) -> _Record | None:
        """Like `Records.find`. Raises OSError if no server knows the id and one was unreachable."""
        if record_id in self._records:
            return await self._records.find(record_id, wait)
        queries = [asyncio.create_task(self._query(address, record_id, wait)) for address in self._addresses]
        failure = None
        try:
            for query in asyncio.as_completed(queries):
                if isinstance(answer := await query, OSError):
                    failure = answer
                elif answer:
                    return answer
        finally:
            for task in queries:
                task.cancel()
        if failure:
            raise failure
        return None

    async def _query(self, address: str, record_id: str, wait: float) -> _Record | OSError | None:
        try:
            reader, writer = await asyncio.open_unix_connection(address, limit=_MAX_RECORD_BYTES)
            with contextlib.closing(writer):
                writer.write(json.dumps([record_id, wait]).encode() + b"\n")
                line = await reader.readline()
        except OSError as error:
            return error
        return json.loads(line) if line else ConnectionResetError("An API server gave no answer.")

    async def _handle_query(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            record_id, wait = json.loads(await reader.readline())
            writer.write(json.dumps(await self._records.find(record_id, wait)).encode() + b"\n")
