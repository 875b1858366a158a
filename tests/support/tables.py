"""Parquet and Arrow files, written by pyarrow."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.harness import BUILD

MODULE = BUILD / "arrow/llmbatch-arrow.so"
FORMATS = ("parquet", "file", "stream")

needs_arrow = pytest.mark.skipif(not MODULE.exists(), reason="this build has no Arrow module")


def table_of(records):
    """With a column for each field of any record, as `datasets` makes it."""
    return pa.Table.from_struct_array(pa.array(records))


def write_table(path, table, form="parquet", group_rows=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if form == "parquet":
        pq.write_table(table, path, row_group_size=group_rows, **options)
    else:
        new = pa.ipc.new_file if form == "file" else pa.ipc.new_stream
        with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, max_chunksize=group_rows)
    return Path(path)


def tool_of(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties][:1]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def chat_with_call(number, tool, arguments):
    call = {"function": {"name": tool["function"]["name"], "arguments": arguments}}
    messages = [
        {"role": "user", "content": f"Question {number}?"},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", **call}]},
        {"role": "tool", "content": "14:32"},
        {"role": "assistant", "reasoning_content": "The tool has spoken.", "content": "At 14:32."},
    ]
    return {"id": number, "tools": [tool], "messages": messages}


def chats_with_tools(count):
    """Their tools and arguments differ, so Arrow pads each with the other's members."""
    calls = [
        (tool_of("next_tide", port={"type": "string"}), {"port": "Brest"}),
        (
            tool_of("sunrise", day={"type": "integer"}, height={"type": "number", "default": 1.5}),
            {"day": 3, "height": 2.0},
        ),
    ]
    return [chat_with_call(number, *calls[number % 2]) for number in range(count)]
