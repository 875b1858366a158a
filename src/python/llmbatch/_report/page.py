"""The report's page, section by section."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files

import numpy as np

from .._token_bytes import Vocabulary
from .._wording import counted
from . import charts
from .examples import article, legend
from .figures import FINISHES, Figures
from .markup import Markup, join, quoted, table, tag

OPENING = '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8"><!-- llmbatch report -->\n'

_MOST_CAUSES = 12
_MEANINGS = {
    "stop": "generated to its end",
    "length": "cut short at the limit",
    "scored": "given text",
    "truncated": "cut by --truncate",
}


def render_page(found: Figures, vocabulary: Vocabulary, notices: Sequence[str]) -> str:
    style, script = (_asset(name) for name in ("page.css", "page.js"))
    # Whatever the data holds, the browser runs nothing else and fetches nothing.
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    sections: list[str] = [_heading(found)]
    sections += [tag("p.notice", notice) for notice in (*_notices(found), *notices)]
    sections += [_totals(found), _mass(found)]
    if len(found.finishes):
        sections.append(tag("div.pair", _entropy(found), _finishes(found), *_lengths(found)))
    sections += [_rejects(found), _examples(found, vocabulary), _job(found)]
    return OPENING + join(
        [
            Markup(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
            Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
            tag("title", f"{found.folder.name} · llmbatch"),
            tag("style", style),
            tag("main", *sections),
            tag("div", id="tip", role="tooltip", hidden=""),
            tag("script", script),
            Markup("</html>\n"),
        ]
    )


def _asset(name: str) -> Markup:
    return Markup(files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _digest(content: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


def _section(title: str, note: str, *content: str) -> Markup:
    return tag("section", tag("div", tag("h2", title), tag("p.note", note)), *content)


def _terms(style: str, terms: Mapping[str, str]) -> Markup:
    return tag(f"dl.{style}", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in terms.items()))


def _source(seen: int, total: int, noun: str) -> str:
    if seen == total:
        return f"From all {noun}s."
    return f"From a sample: {seen:,} of {counted(total, noun)}."


def _heading(found: Figures) -> Markup:
    manifest = found.manifest
    done = f"{len(found.parts):,} of {counted(len(manifest['parts']), 'part')}"
    date = manifest["date"].replace("T", " ").replace("Z", " UTC")
    about = tag("p.note", f"llmbatch report · {done} · started ", tag("time", date))
    return tag("header", tag("h1", quoted(found.folder.name)), about)


def _notices(found: Figures) -> list[str]:
    notices = []
    if len(found.parts) < len(found.manifest["parts"]):
        notices.append("The job is unfinished. This page describes the parts that exist so far.")
    if found.manifest["model"].get("dummy"):
        notices.append("The weights were random (--load-format dummy), so the values mean nothing.")
    if not found.total("rows"):
        notices.append("There are no rows.")
    elif len(found.finishes) < found.total("rows"):
        notices.append(
            "The folder is large. The counts of rows, tokens, targets and rejects are exact; the "
            f"rest comes from rows drawn at random from {counted(found.sampled_parts, 'part')}."
        )
    return notices


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = sum(value >= base**n for n in range(1, len(units)))
    return f"{value / base**power:,.{min(power, 1)}f} {units[power]}"


def _totals(found: Figures) -> Markup:
    totals: dict[str, str] = {}
    for name in ("rows", "tokens", "targets", "rejects"):
        count = found.total(name)
        short = f"{count:,}" if count < 10**8 else _scaled(count, 1000, ["", "k", "M", "B", "T"])
        totals[name.title()] = tag("span", short, title=f"{count:,}")
    totals["On disk"] = _scaled(found.bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])
    if targets := found.total("targets"):
        totals["Bytes a target"] = f"{found.bytes / targets:,.0f}"
    return _terms("totals", totals)


def _mass(found: Figures) -> str:
    if not (mass := found.mass):
        large = "The rows hold too many entries to be read here."
        return _section("Mass captured", large) if found.target_counts.any() else ""
    most = len(mass.mean)
    marked = sorted({most, *(1 << n for n in range(most.bit_length()))})
    note = "The share of the teacher's probability that a target's K best entries hold. "
    if cut := found.manifest["settings"].get("mass"):
        note += f"--mass {cut:g} left {mass.mean_entries:.1f} entries on average. " * (cut < 1)
    keys = tag("p.keys", tag("span.key.mean", "mean"), tag("span.key.low", "5th percentile"))
    rows = ([f"{k:,}", f"{mass.mean[k - 1]:.2%}", f"{mass.low[k - 1]:.2%}"] for k in marked)
    return _section(
        "Mass captured",
        note + _source(mass.targets, found.total("targets"), "target"),
        tag(
            "div.pair",
            tag("div", keys, charts.mass_chart({"low": mass.low, "mean": mass.mean}, marked)),
            table("numbers", ["K", "Mean", "5th percentile"], rows),
        ),
    )


def _entropy(found: Figures) -> str:
    if not len(found.entropy):
        return ""
    note = (
        f"Mean {found.entropy.mean(dtype=float):.2f}, median {np.median(found.entropy):.2f}. "
        f"The tokens' own mean logprob is {found.logprob.mean(dtype=float):.2f}. "
    )
    return _section(
        "Entropy",
        note + _source(len(found.entropy), found.total("targets"), "target"),
        charts.histogram({"targets": found.entropy.clip(0)}, "entropy in nats", "targets", 0.01),
    )


def _finishes(found: Figures) -> Markup:
    counts = {finish: int((found.finishes == finish).sum()) for finish in FINISHES}
    seen = len(found.finishes)
    rows = (
        [
            join([tag(f"span.key.{name}", name), " ", tag("span.note", _MEANINGS[name])]),
            f"{count:,}",
            f"{count / seen:.1%}",
        ]
        for name, count in counts.items()
    )
    return _section(
        "Finish reasons",
        _source(seen, found.total("rows"), "row"),
        charts.share_bar(counts),
        table("numbers", ["Finish", "Rows", "Share"], rows),
    )


def _lengths(found: Figures) -> list[Markup]:
    present = [finish for finish in FINISHES if finish in found.finishes]
    keys = tag("p.keys", *(tag(f"span.key.{finish}", finish) for finish in present))
    source = _source(len(found.finishes), found.total("rows"), "row")
    return [
        _section(
            f"{unit.title()} per row",
            f"{about}Median {np.median(counts):,.0f}, most {counts.max():,}. {source}",
            keys,
            charts.histogram({f: counts[found.finishes == f] for f in present}, unit, "rows", 1),
        )
        for unit, about, counts in [
            ("targets", "", found.target_counts),
            ("tokens", "Prompts included. ", found.token_counts),
        ]
    ]


def _rejects(found: Figures) -> Markup:
    if not (total := found.total("rejects")):
        return _section("Rejects", "None.")
    rows = [
        [
            f"{cause.count:,}",
            join([quoted(cause.first["file"]), f":{cause.first['line']}"]),
            quoted(cause.first["reason"]),
        ]
        for cause in found.causes[:_MOST_CAUSES]
    ]
    if others := found.causes[_MOST_CAUSES:]:
        rest = f"{sum(cause.count for cause in others):,}"
        rows.append([rest, "", counted(len(others), "other cause")])
    records = sum(part.record_end - part.record_start for part in found.parts)
    source = _source(sum(cause.count for cause in found.causes), total, "reject")
    note = f"{total:,} of {counted(records, 'record')} ({total / records:.2%}), by cause. {source} "
    return _section(
        "Rejects",
        join([note, tag("code", "llmbatch status --rejects"), " lists each."]),
        table("rejects", ["Records", "The first", "Its reason"], rows),
    )


def _examples(found: Figures, vocabulary: Vocabulary) -> str:
    if not found.examples:
        return ""
    return _section(
        "Sample rows",
        "Targets are coloured. Point at one for the teacher's alternatives, or reach a row with "
        "Tab and move with the arrow keys.",
        legend(),
        *(article(example, vocabulary) for example in found.examples),
    )


def _job(found: Figures) -> Markup:
    manifest = found.manifest
    first, *others = [entry["path"] for entry in manifest["inputs"]] or [""]
    facts = {
        "model": manifest["model"]["path"],
        **(
            {"LoRA adapter": manifest["model"]["adapter"]} if "adapter" in manifest["model"] else {}
        ),
        "architecture": manifest["model"].get("architecture"),
        "input": first + (f" and {len(others):,} more" if others else ""),
        **{name: manifest.get(name) for name in ("job_id", "version", "device", "vocab_size")},
        **{"-" * min(len(name), 2) + name: value for name, value in manifest["settings"].items()},
    }
    shown = {
        name: quoted(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in facts.items()
        if value not in (None, [], {}) and value is not False
    }
    return _section("Job", "From manifest.json.", _terms("facts", shown))
