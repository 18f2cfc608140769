"""Repeating a run from the recipe that its store recorded."""

from __future__ import annotations

from typing import Any

from cubesep.errors import InputError, unknown_name
from cubesep.pipeline.record import recorded_span
from cubesep.pipeline.run import run
from cubesep.pipeline.yaml_text import load_yaml
from cubesep.store.store import Store


def recorded_job(origin: Any, name: str | None, store: Any, realizations: range | str | None) -> dict[str, Any]:
    """The arguments that repeat a run. It goes into `origin` as named here, wherever that store first stood."""
    opened = Store(origin)
    runs = {finished.name: finished for finished in opened.runs()}
    if not runs:
        raise InputError(f"{opened.url} has no finished run to repeat: run its recipe to the end")
    if name is not None and name not in runs:
        raise unknown_name("run", name, runs)
    recipe = runs[name or list(runs)[-1]].recipe
    return {
        "recipe": load_yaml(recipe, f"the recipe in {opened.url}"),
        "store": opened.objects.location if store is None else store,
        "realizations": recorded_span(recipe) if realizations is None else realizations,
    }


def rerun(
    origin: Any, name: str | None = None, *, store: Any = None, realizations: range | str | None = None, **options: Any
) -> dict[str, bool]:
    """Repeat the last run of the store `origin`, or the one of that `name`, there or into another `store`.

    The other options, and the result, are those of `run`.
    """
    return run(**recorded_job(origin, name, store, realizations), **options)
