"""Rows as running text, each target coloured by its logprob and carrying its alternatives."""

import codecs
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

from .._best_entries import with_best_entries
from .._part import Row
from .._token_bytes import Vocabulary
from .._wording import counted, visible
from .markup import Markup, quoted, shortened, tag

# The least probability of each colour, p0 to p4 in the style sheet.
_SHADES = {"over 80%": 0.8, "40-80%": 0.4, "10-40%": 0.1, "1-10%": 0.01, "under 1%": 0.0}
_ALTERNATIVES = 5
_MOST_TARGETS = 400
_CONTEXT = 60  # tokens kept at each end of a long stretch without targets
_MOST_CONTEXT = 2000  # in a row


@dataclass(frozen=True)
class Example:
    """`shown` has the row's tokens, and of its targets only the first few and their best."""

    details: Row
    mean_logprob: float
    shown: Row


def example(row: Row, details: Row) -> Example:
    names = ("position", "logprob", "entropy", "logprobs", "top_ids", "top_logprobs")
    first = {name: row[name][:_MOST_TARGETS] for name in (*names, "tail_logprob") if name in row}
    best = with_best_entries(first, min(_ALTERNATIVES, row["vocab_size"]))
    shown = {name: values.tolist() for name, values in best.items()}
    return Example(details, float(row["logprob"].mean()), shown | {"input_ids": row["input_ids"]})


def legend() -> Markup:
    keys = (tag(f"span.key.p{i}", name) for i, name in enumerate(_SHADES))
    return tag("p.keys", tag("span", "The token's probability:"), *keys)


def article(row: Example, vocabulary: Vocabulary) -> Markup:
    details = row.details
    title = f"Record {details['record']}" + (
        f", sample {details['sample']}" if details["sample"] else ""
    )
    identifier = details["id"]
    if not isinstance(identifier, str | None):
        identifier = json.dumps(identifier, ensure_ascii=False)
    counts = f"{counted(details['target_count'], 'target')}, mean logprob {row.mean_logprob:.2f}"
    header = tag(
        "header",
        tag("h3", title),
        "" if identifier is None else tag("span.note", "id ", quoted(identifier)),
        tag("span.note", quoted(details["file"]), f":{details['line']}"),
        tag(f"span.note.key.{details['finish']}", details["finish"]),
        tag("span.note", counts),
    )
    return tag("article", header, tag("p.text", *_running_text(row.shown, vocabulary)))


def _running_text(row: Row, vocabulary: Vocabulary) -> Iterator[str]:
    # A character that spans tokens is shown with the last of them.
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    tokens = row["input_ids"]

    def text(start: int, end: int) -> str:
        pieces = map(vocabulary.bytes_of, tokens[start:end].tolist())
        return decoder.decode(b"".join(pieces), final=end == len(tokens))

    def gap(count: int) -> Markup:
        decoder.reset()
        return tag("span.gap", f"… {counted(count, 'token')} not shown …")

    done, context = 0, 0
    for i, position in enumerate(row["position"]):
        context += min(position - done, 3 * _CONTEXT)
        if context > _MOST_CONTEXT:
            break
        if position - done > 3 * _CONTEXT:
            yield text(done, done + _CONTEXT)
            yield gap(position - done - 2 * _CONTEXT)
            done = position - _CONTEXT
        yield text(done, position)
        yield _target(row, i, text(position, position + 1), vocabulary)
        done = position + 1
    rest = len(tokens) - done
    yield gap(rest) if rest > _CONTEXT or done <= row["position"][-1] else text(done, len(tokens))


def _target(row: Row, i: int, text: str, vocabulary: Vocabulary) -> Markup:
    """page.js reads `data-target`."""
    position, logprob = row["position"][i], row["logprob"][i]
    token = int(row["input_ids"][position])
    entries = dict(zip(row["top_ids"][i], row["top_logprobs"][i], strict=True)) | {token: logprob}
    entries = {id: value for id, value in entries.items() if id >= 0 and math.isfinite(value)}
    listed = [[_name(id, vocabulary), round(value, 4)] for id, value in entries.items()]
    own = list(entries).index(token)
    data = [position, round(logprob, 4), round(row["entropy"][i], 3), own, listed]
    shade = next(n for n, least in enumerate(_SHADES.values()) if math.exp(logprob) >= least)
    return tag(
        f"span.p{shade}",
        text.replace("\n", "↵\n"),  # so that there is something to point at
        data_target=json.dumps(data, separators=(",", ":")),
        tabindex=-1 if i else 0,
        aria_describedby="tip",
    )


def _name(token: int, vocabulary: Vocabulary) -> str:
    text = vocabulary.bytes_of(token).decode(errors="backslashreplace")
    return visible(shortened(text, 40)).replace(" ", "␣") if vocabulary.size else text.strip()
