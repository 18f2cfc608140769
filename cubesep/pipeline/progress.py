"""Telling the user how a run is going, on standard error."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_LOG_EVERY_SECONDS = 30


class Reporter:
    """Bars in a terminal or a notebook; plain lines in a batch log."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def say(self, text: str) -> None:
        self._console.print(text)

    @contextmanager
    def stage(self, title: str, blocks: int) -> Iterator[Callable[[int], None]]:
        """Give a function to call with the number of blocks just written."""
        live = self._console.is_terminal or self._console.is_jupyter
        started = logged = time.monotonic()
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=self._console, transient=True, disable=not live) as bars:
            bar = bars.add_task(title, total=blocks)

            def advance(count: int) -> None:
                nonlocal logged
                bars.advance(bar, count)
                if not live and time.monotonic() - logged > _LOG_EVERY_SECONDS:
                    logged = time.monotonic()
                    self.say(f"{title}: {bars.tasks[0].completed:.0f} of {blocks} blocks")

            yield advance
        self.say(f"{title}: wrote {blocks} blocks in {time.monotonic() - started:.1f} s")
