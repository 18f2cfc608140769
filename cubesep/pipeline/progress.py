"""Telling the user how a run is going, on standard error."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_LOG_EVERY_SECONDS = 30


class Reporter:
    """Bars in a terminal or a notebook; plain lines, each with its time, in a batch log."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._is_live = self._console.is_terminal or self._console.is_jupyter

    def say(self, text: str) -> None:
        stamp = "" if self._is_live else f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} "
        self._console.print("\n".join(stamp + line for line in text.splitlines()))

    @contextmanager
    def stage(self, title: str, blocks: int, count_workers: Callable[[], int]) -> Iterator[Callable[[int], None]]:
        """Give a function to call with the number of blocks just written. The log goes on even if none is."""
        columns, over = (*Progress.get_default_columns(), MofNCompleteColumn()), threading.Event()

        def keep_logging() -> None:
            while not over.wait(_LOG_EVERY_SECONDS):
                with suppress(Exception):  # a lost cluster is for the run's own thread to report
                    workers = count_workers()
                    if not over.is_set() and not (self._is_live and workers):
                        self.say(f"{title}: {bars.tasks[0].completed:.0f} of {blocks} blocks, {workers_text(workers)}")

        with Progress(*columns, console=self._console, transient=True, disable=not self._is_live) as bars:
            bar = bars.add_task(title, total=blocks)
            threading.Thread(target=keep_logging, daemon=True).start()
            try:
                yield lambda count: bars.advance(bar, count)
            finally:
                over.set()


def workers_text(count: int) -> str:
    return f"{count or 'waiting for'} worker{'s' * (count != 1)}"
