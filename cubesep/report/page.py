"""One HTML page that needs no other file, no script and no network."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from cubesep.errors import StoreError
from cubesep.report.exhibits import Exhibit

_DOTS_PER_INCH, _CSS_PIXELS_PER_INCH = 120, 96


@dataclass(frozen=True)
class Shown:
    """An exhibit as the page holds it: a picture, a table, or the reason why there is neither."""

    caption: str
    picture: str = ""
    width: int = 0
    table: str = ""
    fault: str = ""


def shown(exhibits: Iterator[Exhibit]) -> list[Shown]:
    """Each exhibit, made. One that fails must not cost a finished run the others."""
    done: list[Shown] = []
    while True:
        exhibit = None
        try:
            if (exhibit := next(exhibits, None)) is None:
                return done
            done.append(_made(exhibit))
        except StoreError:
            raise
        except Exception as error:
            done.append(_failed(exhibit.caption if exhibit else "", error))


def _failed(caption: str, error: Exception) -> Shown:
    return Shown(caption, fault=f"{type(error).__name__}: {error}")


def _made(exhibit: Exhibit) -> Shown:
    # A notebook's own style, such as a dark one or TeX for all text, is not the page's.
    with matplotlib.style.context("default"):
        made = exhibit.make()
        if isinstance(made, Figure):
            return Shown(exhibit.caption, _picture(made), round(made.get_figwidth() * _CSS_PIXELS_PER_INCH))
    return Shown(exhibit.caption, table=made.to_html(escape=True, border=0))


def _picture(figure: Figure) -> str:
    """Maps are much smaller as JPEG, which would blur thin curves."""
    is_map, content = any(panel.images for panel in figure.axes), io.BytesIO()
    kind, options = ("jpeg", {"quality": 85, "subsampling": 0}) if is_map else ("png", {})
    figure.savefig(content, format=kind, dpi=_DOTS_PER_INCH, pil_kwargs=options)
    figure.clear()  # frees the images now; the figure itself waits for the collector
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def render(sections: Mapping[str, Sequence[Shown]], **facts: Any) -> str:
    """The page. All text is escaped: here, or by pandas in the tables."""
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(template).render(sections={k: v for k, v in sections.items() if v}, **facts)
