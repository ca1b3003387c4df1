"""HTTP and JSON. docs/http.md describes what it serves."""

import asyncio
import hashlib
import logging
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import unquote

import msgspec
from aiohttp import hdrs, web

from sdstream.protocol import errors, jsonform, limits
from sdstream.protocol.codec import Message
from sdstream.protocol.operations import OPERATIONS, Export, Import
from sdstream_daemon.dispatch import Caller, Dispatcher, describe
from sdstream_daemon.faults import StartError, log
from sdstream_daemon.fronts.endpoints import is_local
from sdstream_daemon.fronts.listener import Listener
from sdstream_daemon.fronts.openapi import KEY_HEADER, document
from sdstream_daemon.fronts.tokens import Tokens
from sdstream_daemon.models import chores
from sdstream_daemon.models.pace import in_thread
from sdstream_daemon.settings import Settings

LARGE_BODY = 64 << 10
MAX_ARRIVING_BODIES = 64  # large ones, which bounds the memory that they take
STOP_SECONDS = 1.0  # for the last replies to leave

_JSON = {hdrs.CONTENT_TYPE: "application/json"}
_HEADERS = {
    401: _JSON | {hdrs.WWW_AUTHENTICATE: "Bearer"},
    405: _JSON | {hdrs.ALLOW: hdrs.METH_POST},
    429: _JSON | {hdrs.RETRY_AFTER: "1"},
    503: _JSON | {hdrs.RETRY_AFTER: "1"},
}
_OPEN_PATHS = {"/healthz", "/readyz", "/openapi.json"}
_OPERATION_PATH = re.compile(rf"/v1/models/([^/]+)/({'|'.join(OPERATIONS)})")


class Exchange(Caller):
    """One request and its response."""

    one_request_per_client = True
    status = 200
    content: Message | None = None
    ended: asyncio.Future[None] | None = None

    def answer(self, seq: int | None, result: Message) -> None:
        self.content = result
        if self.ended and not self.ended.done():
            self.ended.set_result(None)

    def refuse(self, seq: int | None, error: Message) -> None:
        if "prediction" in error:
            error = error | {"prediction": jsonform.unpacked(error["prediction"])}
        self.status = errors.ERRORS[error["code"]].status
        self.answer(seq, {"error": error})

    def is_reading(self) -> bool:
        return True  # a connection's next request is not read until this response has left


class HttpFront:
    """It listens from the start. Operations are served once it has a `dispatcher`."""

    listener: Listener

    def __init__(self, settings: Settings) -> None:
        self.dispatcher: Dispatcher | None = None
        self.tokens = Tokens(settings)
        self._n_arriving = 0
        self._document = jsonform.encode(document())

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if request.path in _OPEN_PATHS:
            response = self._describe(request)
        else:
            response = await self._operate(request)
        self.listener.wait_for(request.protocol)
        return response

    def _describe(self, request: web.BaseRequest) -> web.Response:
        if request.method not in (hdrs.METH_GET, hdrs.METH_HEAD):
            response = _misdirected(405, f"{request.path} takes GET")
            response.headers[hdrs.ALLOW] = "GET, HEAD"
            return response
        if request.path == "/openapi.json":
            return _respond(self._document)
        if request.path == "/healthz":
            return _respond({"status": "alive"})
        if self.dispatcher and self.dispatcher.is_open:
            return _respond({"status": "ready"})
        return _respond({"status": "starting or stopping"}, 503)

    async def _operate(self, request: web.BaseRequest) -> web.Response:
        exchange = Exchange(self.tokens.access(request.headers.get(hdrs.AUTHORIZATION, "")))
        try:
            if not exchange.access:
                raise errors.UnauthorizedError("give a token: `Authorization: Bearer TOKEN`")
            if not (path := _OPERATION_PATH.fullmatch(request.rel_url.raw_path)):
                known = ", ".join(OPERATIONS)
                return _misdirected(404, f"the path must be /v1/models/NAME/ and one of {known}")
            if request.method != hdrs.METH_POST:
                return _misdirected(405, "an operation takes POST")
            body = await self._read(request)
            if not (self.dispatcher and self.dispatcher.is_open):
                raise errors.UnavailableError("the daemon is starting or stopping; try again")
            model, key = unquote(path[1], errors="surrogateescape"), request.headers.get(KEY_HEADER)
            self.dispatcher.dispatch(exchange, _message(model, path[2], key, body), len(body))
        except Exception as error:
            if self.dispatcher:
                self.dispatcher.refuse(exchange, None, error)
            else:
                exchange.refuse(None, describe(error))
        if exchange.content is None:
            exchange.ended = asyncio.get_running_loop().create_future()
            self.listener.work_for(request.protocol)
            await exchange.ended
        content = exchange.content or {}
        if jsonform.is_long(content):
            return _respond(await in_thread(jsonform.encode_in_parts, content), exchange.status)
        return _respond(jsonform.unpacked(content), exchange.status)

    async def _read(self, request: web.BaseRequest) -> bytes:
        if request.headers.get(hdrs.CONTENT_ENCODING, "identity") != "identity":
            raise errors.BadRequestError("the body must not be compressed")
        if request.content.is_eof():  # it has all arrived, as a small one usually has
            return request.content.read_nowait()
        size = request.content_length
        limits.check_size(size or 0)
        is_large = size is None or size >= LARGE_BODY
        if is_large and self._n_arriving >= MAX_ARRIVING_BODIES:
            raise errors.BusyError(f"{MAX_ARRIVING_BODIES} large requests are already arriving")
        self.listener.wait_for(request.protocol)
        self._n_arriving += is_large
        try:
            if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0  # the response itself has not begun
            return await request.clone(client_max_size=limits.MAX_MESSAGE_BYTES + 1).read()
        except web.HTTPRequestEntityTooLarge:
            raise errors.OverLimitError(
                f"the body is over the message_bytes limit of {limits.MAX_MESSAGE_BYTES:,}"
            ) from None
        except Exception:  # aiohttp has a class for each way in which a body can break off
            raise errors.BadRequestError("the body did not arrive whole") from None
        finally:
            self._n_arriving -= is_large


def _message(model: str, op: str, key: str | None, body: bytes) -> Message:
    """An idempotency key becomes a client of its own, whose `seq` stands for the body."""
    limits.check_size(len(body))
    fields = jsonform.decode(op, body)
    kind, client, seq = OPERATIONS[op].kind, None, 0
    is_transfer = kind.transfer or kind is Import
    if key is None and is_transfer and (kind is not Export or fields.get("pieces")):
        raise errors.BadRequestError(f"the steps of a transfer need one {KEY_HEADER} to name it")
    if key is not None:
        if not 0 < len(key) <= limits.MAX_ID_LENGTH:
            raise errors.BadRequestError(
                f"an {KEY_HEADER} must have 1 to {limits.MAX_ID_LENGTH} characters"
            )
        scope = ascii((model, "" if is_transfer else op, key))
        client = hashlib.sha256(scope.encode()).digest()[:16]
        content = hashlib.sha256(op.encode() + msgspec.json.encode(fields, order="sorted"))
        seq = int.from_bytes(content.digest()[:7])
    fields.update(op=op, model=model, client=client, seq=seq)
    return fields


def _respond(content: Message | bytes, status: int = 200) -> web.Response:
    body = content if isinstance(content, bytes) else jsonform.encode(content)
    return web.Response(body=body, status=status, headers=_HEADERS.get(status, _JSON))


def _misdirected(status: int, message: str) -> web.Response:
    return _respond({"error": describe(errors.BadRequestError(message))}, status)


def _tls(settings: Settings, host: str) -> ssl.SSLContext | None:
    if not settings.http_cert:
        if settings.http_key:
            raise StartError("--http-key needs --http-cert")
        if not is_local(f"tcp://{host}:0") and not settings.http_behind_proxy:
            raise StartError(
                f"{host} can be reached from other machines, so tokens and rows need TLS: give "
                "--http-cert and --http-key, or --http-behind-proxy if a proxy provides it"
            )
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.http_cert, settings.http_key, password="")
    except OSError as error:
        raise StartError(
            f"{settings.http_cert} and its key must be PEM files without a password: {error}"
        ) from None
    return context


@asynccontextmanager
async def serve_http(settings: Settings, host: str, port: int) -> AsyncIterator[HttpFront]:
    tls, front = _tls(settings, host), HttpFront(settings)
    # aiohttp would log a malformed request's own bytes, and those may hold a token or a row.
    silent = logging.Logger("sdstream.http", logging.CRITICAL)
    server = web.Server(front.handle, access_log=None, logger=silent, auto_decompress=False)
    try:
        front.listener = listener = Listener((host, port), tls, server)
    except OSError as error:
        raise StartError(f"cannot serve HTTP on {host}:{port}: {error}") from None
    shown = f"[{host}]" if ":" in host else host
    log.info("HTTP at http%s://%s:%d", "s" * bool(tls), shown, listener.socket.getsockname()[1])
    with listener.socket:
        accepting = asyncio.create_task(listener.accept())
        try:
            async with chores.doing(("ending silent connections", 1.0, listener.end_silent)):
                yield front
        finally:
            accepting.cancel()
            server.pre_shutdown()
            await server.shutdown(STOP_SECONDS)
