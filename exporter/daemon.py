"""The long-running exporter: a steady poll on one thread, HTTP on another, and the signals."""

from __future__ import annotations

import asyncio
import signal
import threading
import time
from collections.abc import Callable

import structlog

from exporter import __version__, logs, vitals
from exporter.config.loader import Config
from exporter.config.schema import Settings
from exporter.engine import Engine
from exporter.errors import UserError
from exporter.model import catalogue as m
from exporter.model.metric import known
from exporter.model.problems import describe
from exporter.polling.bell import Bell
from exporter.polling.journal import Journal
from exporter.web.listener import Listener
from exporter.web.publisher import Publisher
from exporter.web.routes import Routes
from exporter.web.security import Security

log = structlog.get_logger()


class Daemon:
    def __init__(self, config: Config, engine: Engine, reload: Callable[[], Config]) -> None:
        self._settings = config.settings
        self._engine = engine
        self._reload = reload
        self._publisher = Publisher(config.settings)
        self._journal = Journal()
        self._wake = Bell()
        self._reload_wanted = False
        self._stopping = False
        self._config_ok = True
        self._polls = 0

    async def serve(self, address: str) -> None:
        security = Security(self._settings.web.config_file)
        listener = Listener(address, security, Routes(self._publisher, security).handle)
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, stop.set)
        loop.add_signal_handler(signal.SIGHUP, self._ask_for_reload)
        log.info("listening", url=listener.url, version=__version__)
        poller = threading.Thread(target=self._poll_steadily, name="poll", daemon=True)
        poller.start()
        accepting = asyncio.create_task(listener.accept())
        await stop.wait()
        self._stopping = True
        self._wake.ring()
        accepting.cancel()
        listener.close()
        # A poll that waits for a hung device is left behind.
        poller.join(0.2)

    def _ask_for_reload(self) -> None:
        self._reload_wanted = True
        self._wake.ring()

    def _poll_steadily(self) -> None:
        due, failure = time.monotonic(), None
        while not self._stopping:
            try:
                if self._reload_wanted:
                    self._reload_wanted = False
                    self._load_again()
                    due = time.monotonic()
                self._poll()
                failure = None
            except Exception as error:
                # The last snapshot expires and /-/healthy fails, unless the next poll works.
                if failure != describe(error):
                    failure = describe(error)
                    log.error("a poll failed", error=failure)
            # Ticks that were missed are skipped, not made up for.
            interval, now = self._settings.poll.interval, time.monotonic()
            due += interval * (1 + (now - due) // interval) if now > due else interval
            self._wake.wait(due - now)

    def _poll(self) -> None:
        snapshot = self._engine.step()
        self._polls += 1
        own = known(m.POLLS(self._polls), m.CONFIG_OK(int(self._config_ok)), *vitals.read())
        self._publisher.publish(snapshot.adding(own))
        self._journal.record(snapshot)

    def _load_again(self) -> None:
        self._config_ok = False
        try:
            config = self._reload()
        except UserError as error:
            log.error("the configuration was not reloaded; the running one stays", error=str(error))
            return
        settings = config.settings
        if _fixed(settings) != _fixed(self._settings):
            log.error("the configuration was not reloaded: a change under web or path needs a restart")
            return
        logs.configure(settings.log.level, settings.log.format)
        self._engine.configure(config)
        self._publisher.configure(settings)
        self._settings, self._config_ok = settings, True
        log.info("reloaded the configuration")


def _fixed(settings: Settings) -> object:
    return settings.web, settings.path
