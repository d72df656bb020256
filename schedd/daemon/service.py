"""The daemon process: it opens files and ports, creates the `Daemon`, and handles signals and systemd."""

import os
import signal
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import trio

from schedd import __version__
from schedd.config.load import ConfigError, DirectiveStatus, LoadResult
from schedd.config.settings import Config
from schedd.control.history import History
from schedd.control.router import RequestRouter
from schedd.control.server import serve_control
from schedd.daemon.errors import FatalError
from schedd.daemon.logs import LogOutput
from schedd.daemon.loop import Daemon, StateImporter
from schedd.daemon.memory_tuning import tune_memory_management
from schedd.daemon.options import DaemonOptions
from schedd.daemon.state_store import StateStore, open_state_store
from schedd.daemon.systemd import SystemdNotifier
from schedd.executor import MonitoredExecutor
from schedd.pbs import PbsClient, ServerAddress, WakeupPortError, open_wakeup_port, parse_address
lazy from schedd.control.metrics import Metrics
lazy from schedd.control.web.server import serve_http
lazy from schedd.daemon.maui_import import load_maui_state

RESTART_ONLY_SETTINGS = (
    "server.address",
    "server.connections",
    "server.wakeup_port",
    "server.read_only",
    "http.port",
    "http.bind",
)
_SHUTDOWN_REPLY_SECONDS = 0.05
"""Time for the reply to a shutdown command to be sent."""


def get_server_address(config: Config) -> ServerAddress:
    try:
        return parse_address(config.server.address)
    except ValueError as error:
        raise ConfigError(str(error)) from None


@dataclass(frozen=True)
class RunningService:
    daemon: Daemon
    url: str | None


class Service:
    def __init__(self, options: DaemonOptions, *, demo: bool = False) -> None:
        """With `demo`, the log is human-readable, and SIGHUP stops the daemon instead of reloading it."""
        self._options = options
        self._is_demo = demo
        self._load_result = self._load_config()
        self._initial_config = self._load_result.config
        self._log_output = LogOutput()
        self._log_output.configure_logging(self._initial_config.log, human_readable=demo)
        self._notifier = SystemdNotifier(os.environ)
        self._executor = MonitoredExecutor()

    async def run(
        self,
        wakeup_listeners: Sequence[trio.SocketListener] | None = None,
        task_status: trio.TaskStatus[RunningService] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Run until stopped. Raise FatalError or ConfigError, possibly in an exception group."""
        options, config = self._options, self._initial_config
        with (
            trio.open_signal_receiver(signal.SIGHUP, signal.SIGINT, signal.SIGTERM) as signals,
            open_state_store(options.state_directory) as store,
            closing(History(options.state_directory / "history.sqlite3")) as history,
        ):
            client = PbsClient.from_address(
                get_server_address(config),
                timeout=config.server.timeout,
                connection_count=config.server.connections,
                executor=self._executor,
            )
            state_importer = self._create_state_importer(store)
            daemon = Daemon(
                config, client, store, clock=time.time, executor=self._executor, state_importer=state_importer
            )
            daemon.observers.append(history.record_iteration)
            daemon.on_status = self._notifier.set_status
            async with client, trio.open_nursery() as nursery:
                try:
                    if not config.server.read_only:
                        listeners = wakeup_listeners or await self._open_wakeup_listeners()
                        if not options.once:
                            await nursery.start(client.wakeups.serve_wakeups, listeners)
                    url = None if options.once else await self._start_control_servers(nursery, daemon, history)
                except (OSError, WakeupPortError) as error:
                    raise FatalError(str(error)) from error
                nursery.start_soon(self._handle_signals, signals, daemon)
                nursery.start_soon(self._notifier.send_watchdog_pings, self._executor.get_longest_running_seconds)
                self._report_startup(daemon, url)
                task_status.started(RunningService(daemon, url))
                daemon.observers.append(tune_memory_management())
                await daemon.run(once=options.once)
                self._notifier.send_message("STOPPING=1")
                await trio.sleep(0 if options.once else _SHUTDOWN_REPLY_SECONDS)
                nursery.cancel_scope.cancel()
        if options.once and daemon.error_message:
            raise FatalError(daemon.error_message)
        daemon.event_logger.info("daemon_stopped")

    def _load_config(self) -> LoadResult:
        load_result = self._options.load_config()
        get_server_address(load_result.config)  # Raises ConfigError if the address is invalid.
        return load_result

    def _create_state_importer(self, store: StateStore) -> StateImporter | None:
        files = self._load_result.maui_files
        if files is None or store.server_name:
            return None
        maui_state = load_maui_state(files, self._options.maui_copy_directory, self._initial_config, int(time.time()))
        return maui_state.build_changes

    async def _open_wakeup_listeners(self) -> Sequence[trio.SocketListener]:
        port = self._initial_config.server.wakeup_port
        return await open_wakeup_port(port) if port else ()

    async def _start_control_servers(self, nursery: trio.Nursery, daemon: Daemon, history: History) -> str | None:
        """Start the control socket and, if configured, the HTTP server. Return the URL of the latter."""
        router = RequestRouter(daemon, history, config_syntax="maui" if self._load_result.maui_files else "toml")
        daemon.observers.append(router.record_iteration)
        await nursery.start(partial(serve_control, daemon, self._options.socket_path, router=router))
        if daemon.config.http.port is None:
            return None

        metrics = Metrics(daemon)
        daemon.observers.append(metrics.record_iteration)
        return str(await nursery.start(serve_http, daemon, router, metrics))

    def _report_startup(self, daemon: Daemon, url: str | None) -> None:
        options = self._options
        daemon.event_logger.info(
            "daemon_started",
            version=__version__,
            pid=os.getpid(),
            server=str(get_server_address(daemon.config)),
            config=options.config_path and str(options.config_path),
            state_dir=str(options.state_directory),
            socket=None if options.once else str(options.socket_path),
            http=url,
            timezone=str(daemon.config.time_zone),
        )
        _log_config_diagnostics(daemon, self._load_result)
        self._notifier.send_message("READY=1")

    async def _handle_signals(self, signals: AsyncIterator[int], daemon: Daemon) -> None:
        is_stopping = False
        async for signal_number in signals:
            if signal_number == signal.SIGHUP and not self._is_demo:
                await self._reload_config(daemon)
            elif is_stopping:
                raise FatalError("stopped by a second signal, without waiting for the server's replies")
            else:
                is_stopping = True
                self._notifier.send_message("STOPPING=1")
                daemon.request_stop()

    async def _reload_config(self, daemon: Daemon) -> None:
        self._notifier.send_message(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            load_result = await trio.to_thread.run_sync(self._load_config)
            self._log_output.configure_logging(load_result.config.log)
        except (ConfigError, FatalError) as error:
            # The signal may come from logrotate, so reopen the log file even if the configuration is invalid.
            with suppress(FatalError):
                self._log_output.configure_logging(daemon.config.log)
            daemon.event_logger.error("config_rejected", problem=str(error))
        else:
            daemon.apply_config(load_result.config)
            daemon.event_logger.info("config_reloaded")
            _log_config_diagnostics(daemon, load_result)
            old, new = self._initial_config, load_result.config
            if changed := [name for name in RESTART_ONLY_SETTINGS if attrgetter(name)(old) != attrgetter(name)(new)]:
                daemon.event_logger.warning("restart_needed", settings=changed)
        self._notifier.send_message("READY=1")


def _log_config_diagnostics(daemon: Daemon, load_result: LoadResult) -> None:
    for diagnostic in load_result.diagnostics:
        if diagnostic.status is DirectiveStatus.INEFFECTIVE:
            daemon.event_logger.warning("config_remark", remark=str(diagnostic))
        elif diagnostic.status is not DirectiveStatus.APPLIED or diagnostic.note:
            daemon.event_logger.info("config_remark", remark=str(diagnostic))
