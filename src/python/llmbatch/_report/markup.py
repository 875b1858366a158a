"""HTML in which a plain string can only ever be text."""

import html
from collections.abc import Iterable

from .._wording import visible


class Markup(str):
    """HTML that tag() made, or that is the package's own. Any other string is escaped."""


def shortened(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else text[:limit] + "…"


def join(children: Iterable[str]) -> Markup:
    return Markup(
        "".join(c if isinstance(c, Markup) else html.escape(visible(c, "\n\t")) for c in children)
    )


def tag(name: str, *children: str, **attributes: str | float | None) -> Markup:
    """An element. `name` may be followed by classes, as in "p.note"; `aria_label` is aria-label."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(classes) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(visible(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{join(children)}</{name}>")


def quoted(text: str) -> Markup:
    """A user's text on one line, of bounded length, whose direction cannot affect the page's."""
    return tag("bdi", visible(shortened(text)))


def table(style: str, head: Iterable[str], rows: Iterable[Iterable[str]]) -> Markup:
    top = tag("thead", tag("tr", *(tag("th", cell, scope="col") for cell in head)))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag(f"table.{style}", top, tag("tbody", *body))
