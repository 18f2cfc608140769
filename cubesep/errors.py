"""Errors that a user can act on. The command line prints them as one line, with no traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

NOTHING_TO_FIT = "there is no observed sky to fit: keep more in `fit_mask` or, on a footprint, lower `margin_arcmin`"


class CubesepError(Exception):
    """A fault outside cubesep. The message names the cause and the fix."""


class InputError(CubesepError, ValueError):
    """A recipe, file or argument that cannot be used as given."""


class UnknownName(InputError, KeyError):
    """A product, run, channel or key that does not exist."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes


class StoreError(CubesepError):
    """Storage that cannot be reached, read or written."""


class DamagedProduct(StoreError):
    """An object of a finished product is missing or fails its checksum."""


class ClusterError(CubesepError):
    """A Dask cluster that cannot be reached or cannot hold the job."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> UnknownName:
    """The error for a name that is not among `known`, with the nearest one that is."""
    names = list(known)
    listed = ", ".join(names[:24]) + (", ..." if len(names) > 24 else "")
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.4)
    hint = f"did you mean '{nearest[0]}'? " if nearest else ""
    return UnknownName(f"unknown {what} '{name}': {hint}Known: {listed or 'none'}")
