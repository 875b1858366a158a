"""Parquet and Arrow files as input, against pyarrow and against the same rows as JSON Lines."""

import datetime
import gzip
import json
import os
import re
import shutil
import uuid
from decimal import Decimal
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.harness import (
    PROGRAM,
    TEACHER,
    assert_same_rows,
    command,
    llmbatch,
    part_paths,
    read_rejects,
    read_rows,
    run,
    started,
    tool,
    write_jsonl,
)
from support.small_jobs import (
    assert_no_fork,
    gpus,
    mixed_records,
    on_mock_gpus,
    only_error,
    trace_processes,
    traced_calls,
    wait_for_parts,
)
from support.tables import FORMATS, MODULE, chats_with_tools, needs_arrow, table_of, write_table

pytestmark = needs_arrow
each_format = pytest.mark.parametrize("form", FORMATS)


def records_in(path, *seeks):
    printed = run([tool("print_records"), path, *seeks]).stdout
    return [json.loads(text) for text in printed.split("\0")[:-1]]


def tokenize(*arguments, **options):
    return llmbatch("tokenize", "--model", TEACHER, *arguments, **options)


def job(small_job, *arguments, **options):
    return llmbatch(*small_job.settings, "--device=cpu", "--part-rows=3", *arguments, **options)


def prepared(path, *more):
    shutil.rmtree("prepared", ignore_errors=True)
    llmbatch("prepare", "--model", TEACHER, "-o", "prepared", path, *more)
    return json.loads(Path("prepared/manifest.json").read_text())


TEXTS = ['é "quoted" \\ \n\t\0\x1f 😀', None, "", "more than twelve bytes long"]
LISTS = [[1, None], None, [], [4]]
NESTED = [{"a": [{"b": "x"}, None], "c": None}, None, {"a": [], "c": 1.0}, {"a": None, "c": 2.5}]
INSTANT = datetime.datetime.fromisoformat("1969-12-31T23:59:58.250")
IDENTIFIER = "12345678-9abc-def0-1234-56789abcdef0"
# A type, four values, and their JSON where that is something else.
COLUMNS = [
    *((kind, TEXTS) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    (pa.dictionary(pa.int8(), pa.string()), TEXTS),
    (pa.bool_(), [True, None, False, True]),
    (pa.null(), [None] * 4),
    *(
        (f"int{bits}", [-(2 ** (bits - 1)), None, 0, 2 ** (bits - 1) - 1])
        for bits in (8, 16, 32, 64)
    ),
    *((f"uint{bits}", [0, None, 1, 2**bits - 1]) for bits in (8, 16, 32, 64)),
    (pa.float64(), [5.0, -0.0, 1e300, 0.1 + 0.2]),
    (pa.float64(), [float("nan"), float("inf"), -float("inf"), None]),
    (pa.float32(), [0.7, None, 3.0, 1e-9]),
    (pa.float16(), [0.5, None, -2.0, 65504.0]),
    *((kind(pa.int32()), LISTS) for kind in (pa.list_, pa.large_list)),
    (pa.list_(pa.int8(), 2), [[1, 2], [3, None], [5, 6], [7, 8]]),
    (None, NESTED),
    (pa.map_(pa.string(), pa.int32()), [{"a": 1, "b": None}, None, {}, {"c": 3}]),
    (pa.map_(pa.int32(), pa.float32()), [{7: -1.5}] * 4, [{"7": -1.5}] * 4),
    (
        pa.json_(),
        ['{"a": [1, "}\\"", null]}', None, '1, "prompt": "x"', '"text"'],
        [{"a": [1, '}"', None]}, None, '1, "prompt": "x"', "text"],
    ),
    (pa.uuid(), [uuid.UUID(IDENTIFIER).bytes] * 4, [IDENTIFIER] * 4),
    (pa.decimal128(30, 2), [Decimal(f"-{'9' * 28}.05")] * 4, [f"-{'9' * 28}.05"] * 4),
    (pa.timestamp("ms"), [INSTANT] * 4, ["1969-12-31T23:59:58.250"] * 4),
    (pa.timestamp("ns", "UTC"), [0] * 4, ["1970-01-01T00:00:00Z"] * 4),
    (pa.date32(), [INSTANT.date()] * 4, ["1969-12-31"] * 4),
    (pa.time64("us"), [INSTANT.time()] * 4, ["23:59:58.250000"] * 4),
    (pa.duration("ms"), [1500, None, 0, -1]),
]


def columns_that_parquet_lacks():
    codes, places = pa.array([0, 1, 1, 0], pa.int8()), pa.array([0, 0, 1, 1], pa.int32())
    choices = [pa.array([1, 2, 3, 4]), pa.array(["a", None, "c", "d"])]
    return [
        pa.UnionArray.from_sparse(codes, choices),
        pa.UnionArray.from_dense(codes, places, choices),
        pa.RunEndEncodedArray.from_arrays([3, 4], ["run", None]),
        *(pa.array(LISTS, kind(pa.int32())) for kind in (pa.list_view, pa.large_list_view)),
    ]


@each_format
def test_every_type_gives_its_json_from_wherever_a_seek_lands(form):
    columns = [(pa.array(values, kind), [values, *shown][-1]) for kind, values, *shown in COLUMNS]
    if form != "parquet":
        columns += [(array, array.to_pylist()) for array in columns_that_parquet_lacks()]
    table = pa.table({f'"{n}': array for n, (array, _) in enumerate(columns)})
    rows = [{f'"{n}': values[row] for n, (_, values) in enumerate(columns)} for row in range(4)]
    seeks = [3, 1, 2, 2, 0, 3]
    found = records_in(write_table("rows", table, form, group_rows=3), *seeks)
    for ours, wanted in zip(found, rows + [rows[n] for n in seeks], strict=True):
        assert json.dumps(ours, indent=0) == json.dumps(wanted, indent=0)


def test_a_seek_in_a_stream_keeps_up_with_its_dictionaries():
    schema = pa.schema({"text": pa.dictionary(pa.int32(), pa.string())})
    with pa.ipc.new_stream("rows", schema) as writer:
        for words in (["a", "b"], [], ["c"], ["d", "a"]):
            writer.write_batch(pa.record_batch({"text": words}, schema))
    assert "".join(row["text"] for row in records_in("rows", 0, 4, 2)) == "abcda" + "aac"


@pytest.mark.parametrize(
    ("form", "compression"),
    [("parquet", name) for name in ("none", "gzip", "zstd", "brotli", "lz4")]
    + [("file", "lz4"), ("stream", "zstd")],
)
def test_compression(form, compression):
    rows = [{"text": f"row {n}"} for n in range(300)]
    path = write_table("rows", table_of(rows), form, 200, compression=compression)
    assert records_in(path, 170, 299) == [*rows, rows[170], rows[299]]


@each_format
def test_padding_reaches_no_prompt(form):
    """The template prints all that it is given, also members that llmbatch does not know."""
    chats = chats_with_tools(2)
    chats[0]["messages"][2]["result"] = {"tide": {"metres": 4.5}}
    chats[1]["messages"][2]["result"] = {"sun": [{"hour": 6}, {"minute": 2}]}
    chats[1]["messages"][1]["tool_calls"][0]["function"]["arguments"]["day"] = None  # is required
    Path("all.jinja").write_text(
        "{{ tools | tojson(sort_keys=true) }}{% for turn in messages %}<|im_start|>"
        "{{ turn.role }}\n{{ turn | tojson(sort_keys=true) }}<|im_end|>{% endfor %}"
    )
    options = ["--text", "--targets=all", "--chat-template=all.jinja"]
    wanted = tokenize(*options, write_jsonl("rows.jsonl", chats)).stdout
    assert wanted.count("null") == 1 and "minute" in wanted
    assert tokenize(*options, write_table("rows", table_of(chats), form)).stdout == wanted


@pytest.mark.threads
def test_a_job_on_tables_stores_what_it_does_on_json_lines(small_job):
    records = mixed_records(24)
    cuts = {"parquet": records[:11], "file": records[11:16], "stream": records[16:]}
    paths = [write_table(form, table_of(rows), form, 4) for form, rows in cuts.items()]
    paths.insert(1, write_table("empty", table_of(records).slice(0, 0)))
    job(small_job, *paths, "-o", "out", "--shard=1/2")
    job(small_job, *paths, "-o", "out", ranks=2)
    llmbatch("verify", "--max-reject-fraction=0.5", "out")
    rows, wanted = read_rows("out"), read_rows(small_job.expected)
    places = [(form, line + 1) for form, cut in cuts.items() for line in range(len(cut))]
    for row, other in zip(rows, wanted, strict=True):
        assert (row.json["file"], row.json["line"]) == places[row.record]
        row.json["line"] = other.json["line"]
        assert row.json["extra"].pop("unusable", None) is None
    assert_same_rows(rows, wanted)
    assert [(x["record"], x["file"], x["line"]) for x in read_rejects("out")] == [(7, "parquet", 8)]
    assert "stream:3" in llmbatch("show", "--record=18", "out").stdout


def test_arrow_starts_no_process_and_no_pool_of_threads(small_job):
    def threads_of(path):
        job(small_job, path, "--limit=2", wrapper=trace_processes(f"{path}.log"))
        assert_no_fork(f"{path}.log", ranks=1)
        return len([*Path().glob(f"{path}.log.*")])

    records = mixed_records(6)
    usual = threads_of(write_jsonl("lines", records))
    for form in FORMATS:  # one is jemalloc's, where Arrow was built with it
        path = write_table(form, table_of(records), form, compression="zstd")
        assert threads_of(path) <= usual + 1


def bytes_read(path, *arguments):
    log = Path("reads.log")
    trace = ["strace", "-ff", "-qq", "-P", Path(path).resolve(), "-e", "read,pread64", "-o", log]
    llmbatch(*arguments, wrapper=trace)
    logs = [*Path().glob("reads.log.*")]
    calls = [call for log in logs for call in traced_calls(log, "read", "pread64")]
    for log in logs:
        log.unlink()
    return sum(int(call.rpartition("= ")[2]) for call in calls)


def with_pictures(rows, picture_bytes):
    pictures = [{"bytes": os.urandom(picture_bytes), "path": f"{n}.png"} for n in range(rows)]
    return table_of([{"text": "A picture.", "picture": x, "raw": b"\xff"} for x in pictures])


@each_format
def test_binary_values_are_left_out_unless_a_field_uses_them(form):
    path = write_table("rows", with_pictures(1, 10), form)
    assert records_in(path) == [{"text": "A picture.", "picture": {"path": "0.png"}}]
    assert '"picture" in rows' in tokenize(path).stderr
    assert "UTF-8" in tokenize(path, "--field", "text=raw", status=2).stderr
    unmarked = table_of([{"prompt": b"Why", "reply": b" not", "id": b"\xff\x01"}])
    unmarked = unmarked.set_column(2, "id", unmarked["id"].cast(pa.binary(2)))
    options = [write_table("rows", unmarked, form), "--field", "completion=reply"]
    assert tokenize("--text", *options).stdout == "0\tWhy⟦ not⟧\n"
    llmbatch("--model", TEACHER, "--device=cpu", *options)
    assert read_rows("rows.logprobs")[0].json["id"] == "ff01"


def test_unused_binary_columns_are_not_read(small_job):
    path = write_table("rows", with_pictures(16, 2**20), group_rows=4)
    assert bytes_read(path, *small_job.settings, "--device=cpu", path) < 2**21


def test_a_share_reads_only_its_own_row_groups(small_job):
    random = Random(0)
    rows = [{"input_ids": [1, 2], "filler": random.randbytes(2**17).hex()} for _ in range(32)]
    path = write_table("rows", table_of(rows), group_rows=1, compression="none")
    options = [*small_job.settings, "--part-rows=1", "-o", "out", path]
    llmbatch("prepare", *options)
    assert bytes_read(path, *options, "--device=cpu", "--shard=31/32") < path.stat().st_size / 4
    assert [row.json["extra"]["filler"] for row in read_rows("out")] == [rows[31]["filler"]]


def spoil_page_header(path, group):
    start = pq.read_metadata(path).row_group(group).column(0).data_page_offset
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 8)


def test_the_scan_goes_by_the_footer_and_a_job_stops_at_a_damaged_page(small_job):
    rows = [{"text": f"row {n}"} for n in range(48)]
    path = write_table("rows", table_of(rows), group_rows=40, use_dictionary=False)
    spoil_page_header(path, 1)
    assert prepared(path)["inputs"][0]["records"] == 48
    said = only_error(job(small_job, path, "-o", "out", status=1).stderr)
    assert "rows is a Parquet file that is cut, damaged" in said and "row 41" in said
    assert not Path("out/_SUCCESS").exists()


def test_parts_are_sized_by_the_rows_not_by_their_dictionary():
    rows = pa.DictionaryArray.from_arrays([0] * 5000, ["x" * 2**17])
    table = pa.table({"input_ids": [[1, 2]] * 5000, "filler": rows})
    parts = prepared(write_table("rows", table))["parts"]
    assert len(parts) == 3  # of 625 MiB, at 256 each


@each_format
def test_a_file_is_the_same_job_only_with_the_same_content(small_job, form):
    def write(name, word="cat", column="note"):
        rows = [{"text": "Some words.", column: word if n == 40 else "cow"} for n in range(45)]
        plain = {"compression": "none", "write_statistics": False} if form == "parquet" else {}
        return write_table(name, table_of(rows), form, 20, **plain)

    job(small_job, write("rows"), "-o", "out", "--shard=0/15")
    for other in (write("value", word="dog"), write("name", column="nose")):
        assert other.stat().st_size == Path("rows").stat().st_size
        assert "content of the input" in job(small_job, other, "-o", "out", status=2).stderr
    job(small_job, write("moved"), "-o", "out", "--shard=14/15")
    assert len(part_paths("out")) == 2


@pytest.mark.parametrize("form", ["parquet", "stream"])
@pytest.mark.parametrize(("word", "status"), [(b"dog", 1), (b"cat", 0)])
def test_an_edit_inside_the_group_that_a_job_is_reading(small_job, form, word, status):
    """Also without a change, a write has the group hashed again."""
    rows = [{"input_ids": [1, 2], "note": f"{'cow' if n < 7 else 'cat'} {n}"} for n in range(8)]
    plain = {"compression": "none", "write_statistics": False} if form == "parquet" else {}
    path = write_table("rows", table_of(rows), form, **plain)
    words = [*small_job.settings, path, "-o", "out", "--part-rows=1"]
    words += ["--max-num-seqs=1", "--max-num-batched-tokens=2"]
    with started(on_mock_gpus(*words), env=gpus(1, "slow")) as process:
        wait_for_parts("out")
        with path.open("r+b") as file:
            file.seek(file.read().index(b"cat 7"))
            file.write(word)
        said = process.communicate(timeout=120)[1]
    assert process.returncode == status, said
    assert ("rows has changed while it was read" in said) == (status == 1)


def test_the_identity_does_not_depend_on_the_version_of_arrow():
    """Arrow 24 and 27 gave these hashes, of files that are never written again."""
    folder = Path(__file__).with_name("tables")
    hashes = {path.name: prepared(path)["inputs"][0]["hash"] for path in folder.iterdir()}
    assert hashes == {"chats.parquet": "108709167d2663e9", "chats.arrow": "515fd5752812f121"}
    content = (folder / "chats.parquet").read_bytes()
    Path("newer").write_bytes(content.replace(b"arrow version 27", b"arrow version 99"))
    assert Path("newer").read_bytes() != content
    assert prepared("newer")["inputs"][0]["hash"] == hashes["chats.parquet"]


@each_format
def test_a_cut_or_joined_file_is_refused(form):
    table = table_of([{"text": f"row {n}"} for n in range(6)])
    path = Path("rows.parquet" if form == "parquet" else "rows.arrow")
    whole = write_table(path, table, form, 2).read_bytes()
    batch_starts = [found.start() for found in re.finditer(b"\xff\xff\xff\xff", whole)]
    damaged = [whole[:size] for size in {0, 3, 9, len(whole) // 2, len(whole) - 1, *batch_starts}]
    damaged += [whole[: len(whole) // 2].ljust(len(whole), b"\0"), bytes(len(whole)), whole * 2]
    good = write_jsonl("good.jsonl", [{"text": "Some words."}])
    for content in damaged:
        path.write_bytes(content)
        said = llmbatch("prepare", "--model", TEACHER, good, path, status=2).stderr
        assert f"{path} is" in said and "damaged" in said
    path.write_bytes(gzip.compress(whole))
    assert "unpack it" in tokenize(path, status=2).stderr


def test_an_offset_outside_its_array_is_refused():
    path = write_table("rows", table_of([{"text": "abc"}, {"text": "defg"}]), "stream")
    offsets = pa.array([0, 3, 7], pa.int32()).buffers()[1].to_pybytes()
    path.write_bytes(path.read_bytes().replace(offsets, offsets[:7] + b"\x70" + offsets[8:]))
    assert "outside its array" in tokenize(path, status=2).stderr


def test_a_page_that_fails_its_checksum_is_refused():
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    path = write_table("rows", table_of([{"text": "The cat."}]), **options)
    path.write_bytes(path.read_bytes().replace(b"cat", b"dog"))
    assert "checksum" in tokenize(path, status=2).stderr


def test_a_row_that_is_too_large_is_a_reject():
    table = pa.table({"text": ["Some words."] * 2, "filler": ["x" * 2**26, "x"]})
    result = tokenize(write_table("rows", table, "stream"), status=3)
    assert "line 1: record 0" in result.stderr and "64.0 MiB" in result.stderr
    assert json.loads(result.stdout)["record"] == 1


def test_without_arrow_the_program_runs_and_says_how_to_get_it():
    alone = Path(shutil.copy(PROGRAM, "llmbatch")).resolve()
    rows = [{"text": "Some words."}]
    words = command("tokenize", "--model", TEACHER, program=alone)
    path = write_table("rows.parquet", table_of(rows))
    said = run([*words, path], status=2).stderr
    assert "rows.parquet is a Parquet file, but" in said and "`make arrow`" in said

    # As on a node that lacks Arrow's libraries.
    Path("arrow").mkdir()
    Path("arrow", MODULE.name).write_bytes(MODULE.read_bytes().replace(b"libparq", b"libnone"))
    said = run([*words, path], status=2).stderr
    assert "does not load here (libnone" in said and "`make arrow`" in said
    assert run([*words, write_jsonl("rows.jsonl", rows)]).stdout
