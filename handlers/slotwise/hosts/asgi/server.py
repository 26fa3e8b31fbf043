"""Runs the native host: bind, load, serve, and drain on a signal."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator

import uvicorn

from slotwise.common.errors import LoadError, ShuttingDownError
from slotwise.common.logs import log
from slotwise.hosts.asgi.routes import create_app
from slotwise.service.service import Service

_LAST_BYTES_SECONDS = 2  # after the drain, for the errors of what was cut off to be sent


def bind(host: str, port: int) -> socket.socket:
    """Take the port before the model loads, but accept nothing until it has."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise LoadError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --port or --host"
        ) from None
    return listener


class _Server(uvicorn.Server):
    def __init__(self, service: Service, on_ready: Callable[[], None]) -> None:
        drain = service.settings.drain_timeout
        config = uvicorn.Config(
            create_app(service),
            lifespan="off",
            ws="none",
            access_log=False,
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than the load balancers in front keep theirs
            timeout_graceful_shutdown=int(drain) + 1 + _LAST_BYTES_SECONDS,
        )
        super().__init__(config)
        self._service, self._on_ready = service, on_ready
        loop = asyncio.get_running_loop()
        service.supervisor.on_failure.append(
            lambda _: loop.call_later(_LAST_BYTES_SECONDS, setattr, self, "should_exit", True)
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own raises the signal again when it is done, before the engine is closed.
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(self._stop))
        yield

    def _cut_off(self) -> None:
        self._service.stop_all(ShuttingDownError())

    def _stop(self) -> None:
        if self.should_exit:
            return self._cut_off()
        drain = self._service.settings.drain_timeout
        log.info("stopping; running requests get %g s, or until a second signal", drain)
        self.should_exit = True
        asyncio.get_running_loop().call_later(drain, self._cut_off)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()


def run(
    start: Callable[[], Awaitable[Service]], listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    async def main() -> None:
        service = await start()
        try:
            await _Server(service, on_ready).serve([listener])
        finally:
            await service.close()
        if failure := service.supervisor.failure:
            raise LoadError(failure.message)

    try:
        import uvloop
    except ImportError:
        asyncio.run(main())
    else:
        uvloop.run(main())
