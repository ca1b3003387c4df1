"""The daemon's life: start, serve, stop."""

import asyncio
import gc
import logging
import os
import signal
import sys
from contextlib import AsyncExitStack, ExitStack

from sdstream_daemon import systemd
from sdstream_daemon.dispatch import Dispatcher
from sdstream_daemon.faults import log
from sdstream_daemon.fronts import endpoints
from sdstream_daemon.fronts.descriptors import raise_file_limit
from sdstream_daemon.fronts.keys import Keyring
from sdstream_daemon.fronts.prometheus import serve_metrics
from sdstream_daemon.fronts.zeromq import serve_zeromq
from sdstream_daemon.models import chores, lifecycle
from sdstream_daemon.settings import Settings
from sdstream_daemon.storage.directory import take_state_dir

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
SWITCH_SECONDS = 0.0002  # the longest that another thread's Python code may hold up the server

_PRIORITIES = {logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6}


class JournalFormatter(logging.Formatter):
    """journald adds the time itself, and reads a line's priority from a prefix."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_PRIORITIES.get(record.levelno, 3)}>"
        return "\n".join(prefix + line for line in record.getMessage().splitlines())


def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT. Raises `StartError` if the daemon cannot start."""
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(JournalFormatter() if "JOURNAL_STREAM" in os.environ else plain)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    os.umask(0o077)
    raise_file_limit()
    sys.setswitchinterval(SWITCH_SECONDS)
    for number in STOP_SIGNALS:
        # Until the daemon serves it has nothing to save, and a compile cannot be interrupted.
        signal.signal(number, lambda *_: os._exit(0))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    asyncio.run(_run(settings))


async def _run(settings: Settings) -> None:
    async with AsyncExitStack() as stack:
        chosen, keyring = endpoints.chosen(settings), Keyring(settings)
        stack.enter_context(take_state_dir(settings.state_dir))
        sockets = stack.enter_context(ExitStack())
        for endpoint in chosen:
            endpoint.reserve(sockets)
        http = None
        if settings.http:
            from sdstream_daemon.fronts.http import serve_http  # aiohttp is slow to import

            http = await stack.enter_async_context(serve_http(settings, *settings.http))
        systemd.ask_for_time("loading models")
        registry = await stack.enter_async_context(lifecycle.running(settings))
        gc.freeze()  # a full collection of numba's objects would stop the server for 50 ms
        dispatcher = Dispatcher(registry)
        if settings.metrics:
            stack.callback(serve_metrics(registry, registry.meter, *settings.metrics))
        routine: list[chores.Chore] = [
            ("sampling rates", 1.0, registry.meter.sample),
            ("expiring transfers", 1.0, registry.transfers.expire),
            ("trimming receipts", 1.0, dispatcher.trim_receipts),
            ("expiring receipts", 3600.0, dispatcher.expire_receipts),
        ]
        if seconds := systemd.watchdog_seconds():
            routine.append(("the watchdog", seconds, systemd.feed_watchdog))
        await stack.enter_async_context(chores.doing(*routine))
        addresses = await stack.enter_async_context(
            serve_zeromq(settings, chosen, dispatcher, keyring)
        )
        stack.push_async_callback(dispatcher.close)  # while the fronts can still send its replies

        def reload() -> None:
            keyring.reload()
            if http:
                http.tokens.reload()

        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, stop.set)
        loop.add_signal_handler(signal.SIGHUP, reload)
        if http:
            http.dispatcher = dispatcher
        log.info("ready with %d model(s), listening on %s", len(registry.models), addresses)
        systemd.notify("READY=1", f"STATUS=listening on {addresses}")
        await stop.wait()
        systemd.notify("STOPPING=1")
        systemd.ask_for_time("saving models")
    log.info("stopped")
