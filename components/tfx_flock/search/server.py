"""Carries a search's requests over gRPC, as JSON, so that no generated code has to suit both protobuf 3 and 6."""

from __future__ import annotations

import asyncio
import functools
import hmac

import grpc

from tfx_flock import jsonable
from tfx_flock.search import messages
from tfx_flock.search.service import Service

_OPTIONS = [
    ("grpc.max_receive_message_length", messages.MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),
    ("grpc.http2.max_ping_strikes", 0),  # Or it would hang up on the clients' keepalive.
]


def serve(service: Service, address: str, token: str) -> None:
    """Returns when the service does."""
    asyncio.run(_serve(service, address, token))


async def _serve(service: Service, address: str, token: str) -> None:
    async def handle(kind: type[messages.Call], data: bytes, context: grpc.aio.ServicerContext) -> bytes:
        given = next((value for key, value in context.invocation_metadata() if key == messages.TOKEN_HEADER), "")
        if not hmac.compare_digest(given.encode(), token.encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "The call lacks this job's token.")
        try:
            request = jsonable.decode(kind, data)
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"Malformed {kind.METHOD}: {str(error)[:500]}")
        reply = await service.answer(request)
        try:
            encoded = jsonable.encode(reply)
        except ValueError as error:  # Or the worker would ask again until its patience ran out.
            await context.abort(grpc.StatusCode.DATA_LOSS, f"Its reply is malformed: {str(error)[:500]}")
        return encoded

    handlers = {
        kind.METHOD: grpc.unary_unary_rpc_method_handler(functools.partial(handle, kind)) for kind in messages.REQUESTS
    }
    server = grpc.aio.server(options=_OPTIONS)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(messages.SERVICE, handlers)])
    server.add_insecure_port(address)
    await server.start()
    try:
        await service.run()
    finally:
        await server.stop(0.5)
