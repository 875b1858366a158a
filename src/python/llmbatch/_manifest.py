"""Whether a manifest is still as it was written. These are the checks of manifest_check.c."""

import json
from bisect import bisect_right
from itertools import accumulate
from typing import Any

import xxhash

Manifest = dict[str, Any]

_REPEATED_SETTINGS = ("logprobs", "store", "mass", "draws", "kd_temperatures")
_ESCAPES = {code: f"\\u{code:04X}" for code in range(0x20)} | {
    ord(character): json.dumps(character)[1:-1] for character in '"\\\b\f\n\r\t'
}


def check_manifest(manifest: Manifest) -> None:
    """Raises ValueError, or for a member that is missing or of another type what Python does."""
    if derive_job_id(manifest) != manifest["job_id"]:
        raise ValueError(
            "its inputs, model, tokenizer and settings are not those that its job_id stands for"
        )
    for key in _REPEATED_SETTINGS:
        if manifest["settings"].get(key.replace("_", "-"), manifest[key]) != manifest[key]:
            raise ValueError(f'"{key}" is not what its settings say')
    if manifest["settings"].get("query-ids") != manifest.get("query_ids"):
        raise ValueError('"query_ids" is not what its settings say')
    _check_edges(manifest)
    if "checksum" in manifest and manifest["checksum"] != derive_checksum(manifest):
        raise ValueError("it is not what its checksum stands for")


def derive_job_id(manifest: Manifest) -> str:
    placed = [*manifest["inputs"], manifest["model"]]
    identity = [_without(each, "path", "stamp") for each in placed]
    text = _spelled([*identity, manifest["tokenizer"], manifest["settings"]]).encode()
    return xxhash.xxh3_64_hexdigest(text, 0) + xxhash.xxh3_64_hexdigest(text, 1)


def derive_checksum(manifest: Manifest) -> str:
    return xxhash.xxh3_64_hexdigest(_spelled(_without(manifest, "checksum")).encode())


def _check_edges(manifest: Manifest) -> None:
    input_ends = list(accumulate(entry["records"] for entry in manifest["inputs"]))
    end, before = 0, None
    for number, part in enumerate(manifest["parts"]):
        if not end == part["record_start"] < part["record_end"]:
            raise ValueError(f"part {number} does not take up where the one before it ends")
        is_in_order = (
            before is None
            or before["file"] != part["file"]
            or (before["offset"] < part["offset"] and before["line"] <= part["line"])
        )
        if not is_in_order or bisect_right(input_ends, end) != part["file"]:
            raise ValueError(f"part {number} does not start where its first record lies")
        end, before = part["record_end"], part
    if end != (records := max(input_ends, default=0)):
        raise ValueError(f"its parts have {end} records, and its inputs {records}")


def _without(members: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in members.items() if key not in keys}


def _spelled(value: object) -> str:
    """As the program's JSON library writes it for a hash: compact, and with sorted keys."""
    if isinstance(value, dict):
        members = (f"{_spelled(key)}:{_spelled(value[key])}" for key in sorted(value))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, float):
        digits, _, exponent = f"{value:.17g}".partition("e")
        if exponent:
            return f"{digits}e{int(exponent)}"
        return digits if "." in digits else f"{digits}.0"
    return str(value) if type(value) is int else json.dumps(value)
