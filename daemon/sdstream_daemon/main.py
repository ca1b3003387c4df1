"""The daemon's life: start, serve, stop."""

import asyncio
import gc
import logging
import os
import signal
import sys
from contextlib import ExitStack
from functools import partial

import zmq

import sdstream
from sdstream_daemon import systemd
from sdstream_daemon.commands.transfers import Transfers
from sdstream_daemon.dispatch import Dispatcher
from sdstream_daemon.faults import as_refusal, log
from sdstream_daemon.fronts import endpoints, legacy
from sdstream_daemon.fronts.keys import Keyring
from sdstream_daemon.fronts.prometheus import serve_metrics
from sdstream_daemon.fronts.zeromq import ZeroMQFront
from sdstream_daemon.meter import Meter
from sdstream_daemon.models import chores, recovery
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.models.replica import Follower
from sdstream_daemon.settings import Settings
from sdstream_daemon.storage.store import Store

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
    sys.setswitchinterval(SWITCH_SECONDS)
    for number in STOP_SIGNALS:
        # Until the daemon serves it has nothing to save, and a compile cannot be interrupted.
        signal.signal(number, lambda *_: os._exit(0))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    asyncio.run(_run(settings))


async def _run(settings: Settings) -> None:
    with ExitStack() as stack:
        chosen, keyring = endpoints.chosen(settings), Keyring(settings)
        stack.enter_context(recovery.take_state_dir(settings.state_dir))
        for endpoint in chosen:
            endpoint.reserve(stack)
        context = stack.enter_context(zmq.Context[zmq.Socket[bytes]]())
        store = Store(settings.state_dir)
        stack.callback(store.close)
        registry, meter, transfers = Registry(settings, store), Meter(), Transfers()
        dispatcher = Dispatcher(registry, meter, legacy.table(meter, transfers))
        fronts: list[ZeroMQFront] = []

        def tidy() -> None:
            meter.sample()
            transfers.expire()
            for front in fronts:
                front.forget_idle_peers()

        routine = [partial(chores.repeat, "tidying", 1.0, tidy)]
        if settings.follow:
            follower = Follower(registry, meter, context)
            stack.callback(follower.close)
            await follower.recall()
            routine.append(
                partial(chores.repeat, "following", settings.follow_every, follower.sync)
            )
        else:
            routine += [
                partial(chores.repeat, name, seconds, partial(chore, registry))
                for name, seconds, chore in (
                    ("taking snapshots", 0.1, chores.snapshot),
                    ("releasing late labels", 0.1, chores.release),
                    ("trimming receipts", 1.0, chores.trim_receipts),
                    ("expiring receipts", 3600.0, chores.expire_receipts),
                )
            ]
        if seconds := systemd.watchdog_seconds():
            routine.append(partial(chores.repeat, "the watchdog", seconds, systemd.feed_watchdog))

        sdstream.create(settings.kind, **settings.model_settings)  # a slip shows before the wait
        systemd.ask_for_time("loading models")
        for kind in sdstream.KINDS if settings.all_kinds else [settings.kind]:
            await registry.warm_up(kind)
        await recovery.recover(registry)
        gc.freeze()  # a full collection of numba's objects would stop the server for 50 ms

        tasks = [keyring.guard(context)]
        try:
            routers = [endpoint.bind(context, settings, stack) for endpoint in chosen]
            if settings.metrics:
                stack.callback(serve_metrics(registry, meter, *settings.metrics))
            tasks += [asyncio.create_task(start()) for start in routine]
            stale = meter.stale_seconds if settings.follow else None
            fronts += [
                ZeroMQFront(r, dispatcher, keyring, stale, len(routers) < 2) for r in routers
            ]
            await _serve_until_stopped(routers, keyring, len(registry.models))
            for front in fronts:
                front.stop_reading()
            await dispatcher.close()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        await _save(registry)
    log.info("stopped")


async def _serve_until_stopped(
    routers: list[zmq.Socket[bytes]], keyring: Keyring, n_models: int
) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, stop.set)
    loop.add_signal_handler(signal.SIGHUP, keyring.reload)
    addresses = " ".join(router.getsockopt_string(zmq.LAST_ENDPOINT) for router in routers)
    log.info("ready with %d model(s), listening on %s", n_models, addresses)
    systemd.notify("READY=1", f"STATUS=listening on {addresses}")
    await stop.wait()
    systemd.notify("STOPPING=1")
    systemd.ask_for_time("saving models")


async def _save(registry: Registry) -> None:
    # What the chores had begun is finished first.
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
    try:
        await chores.snapshot(registry, everything=True)
    except Exception as error:
        log.warning("no last snapshot; the next start will use the log: %s", as_refusal(error))
