"""`python -m llmbatch report`, read back with an HTML parser, and with Chromium if it is there."""

import base64
import hashlib
import json
import re
import shutil
import unicodedata
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest

from llmbatch._part import Part
from llmbatch._report import figures
from made_up_output import write_output
from support.exports import RECORDS, chat, package, teacher_job
from support.harness import TEACHER, llmbatch, part_paths, read_rows, run, write_jsonl
from support.small_jobs import only_error

HOSTILE = "</script><!--<img src=x onerror=\"alert('1')\">&amp;\x1b[2J\r\u202e\u2066\x9b"
AS_SHOWN = "</script><!--<img src=x onerror=\"alert('1')\">&amp;\\x1b[2J\\r\\u202e\\u2066\\x9b"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.builder = TreeBuilder()
        self.feed(source)
        self.root = self.builder.close()
        self.text = text(self.root.find(".//main"))

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag == "meta":
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag

    def handle_data(self, data):
        self.builder.data(data)

    def section(self, title):
        return next(s for s in self.root.iter("section") if s.find(".//h2").text == title)

    def table(self, title):
        return [[text(cell) for cell in row] for row in self.section(title).findall(".//tbody/tr")]

    def total(self, name):
        return text(self.root.find(f".//dl/div[dt='{name}']/dd"))


def text(element):
    return "".join(element.itertext())


def report(folder, *options):
    package("report", folder, "-o", "report.html", *options)
    return Page(Path("report.html").read_text(encoding="utf-8"))


def counts_in_plot(section):
    hints = (text(title) for title in section.iter("title"))
    return [int(re.search(r": ([\d,]+)", hint)[1].replace(",", "")) for hint in hints]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    records = [*RECORDS, {"question": 1}, {"other": 2}, {"input_ids": [1, 5000]}]
    folder = tmp_path_factory.mktemp("report") / "out"
    return teacher_job(folder, "--logprobs", 12, "--mass", 0.99, records=records, status=3)


def test_the_figures_are_the_folders(job):
    page, rows = report(job), read_rows(job)
    targets = {name: np.concatenate([r.targets[name] for r in rows]) for name in rows[0].targets}
    assert page.total("Rows") == "8"
    assert page.total("Targets") == str(len(targets["position"]))
    assert page.total("Rejects") == "3"
    assert "sample:" not in page.text

    mass = np.exp(targets["top_logprobs"].astype(float)).cumsum(axis=1)
    table = page.table("Mass captured")
    assert [k for k, _, _ in table] == ["1", "2", "4", "8", "12"]
    for k, *shown in table:
        expected = 100 * np.array([np.mean(at_k := mass[:, int(k) - 1]), np.quantile(at_k, 0.05)])
        np.testing.assert_allclose([float(s[:-1]) for s in shown], expected, atol=0.006)
    assert f"--mass 0.99 left {(targets['top_ids'] >= 0).sum(axis=1).mean():.1f}" in page.text

    assert f"Mean {targets['entropy'].mean():.2f}," in text(page.section("Entropy"))
    assert sum(counts_in_plot(page.section("Entropy"))) == len(targets["entropy"])
    assert sum(counts_in_plot(page.section("Tokens per row"))) == 8
    assert f"most {max(len(row.tokens) for row in rows)}." in text(page.section("Tokens per row"))
    assert [count for _, count, _ in page.table("Finish reasons")] == ["3", "2", "3", "0"]
    causes = [(count, place) for count, place, _ in page.table("Rejects")]
    assert causes == [("2", f"{job}.jsonl:8"), ("1", f"{job}.jsonl:10")]


def test_rows_show_their_text_and_alternatives(job):
    articles = report(job).root.findall(".//article")
    for article, row in zip(articles, read_rows(job), strict=True):
        spans = article.findall(".//*[@data-target]")
        assert [span.get("tabindex") for span in spans] == ["0"] + ["-1"] * (len(spans) - 1)
        assert len(spans) == len(row.targets["position"])
        for i, span in enumerate(spans):
            position, logprob, _, own, entries = json.loads(span.get("data-target"))
            assert position == row.targets["position"][i]
            assert logprob == entries[own][1] == pytest.approx(row.targets["logprob"][i], abs=1e-4)
            assert entries[0][1] == pytest.approx(row.targets["top_logprobs"][i, 0], abs=2e-3)
            assert (span.get("class") == "p0") == (logprob >= np.log(0.8))
    assert text(articles[3].find("p")) == RECORDS[2]["text"]


@pytest.fixture(scope="module")
def hostile_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile") / "<b>'\"&amp;\x1b\u202e"
    records = [
        {"text": f"A {HOSTILE} 語 שלום", "id": HOSTILE},
        chat(HOSTILE) | {"id": {HOSTILE: 1}, "max_tokens": 2},
        {"<img src=x>\u202e": 1},
    ]
    return teacher_job(folder, "--stop", HOSTILE, records=records, status=3)


def test_users_text_stays_text(hostile_job):
    page = report(hostile_job)
    scored, generated = page.root.iter("article")
    assert text(scored.find("p")) == f"A {AS_SHOWN} 語 שלום"
    assert f"id {AS_SHOWN}" in text(scored.find("header"))
    assert AS_SHOWN in text(generated.find("p"))
    name = "<b>'\"&amp;\\x1b\\u202e"
    assert text(page.root.find(".//h1")) == name
    ((_, place, reason),) = page.table("Rejects")
    assert place.endswith(f"{name}.jsonl:3")
    assert "<img src=x>" in reason

    source = Path("report.html").read_bytes().decode()
    assert {c for c in source if unicodedata.category(c).startswith("C")} == {"\n"}
    elements = list(page.root.iter())
    assert [e.tag for e in elements if e.tag in ("script", "img", "b", "link")] == ["script"]
    assert not [key for e in elements for key in e.attrib if re.match("on|src|href|style", key)]
    assert "://" not in source


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser_the_keyboard_and_the_pointer_bring_up_alternatives(hostile_job):
    targets = report(hostile_job).root.findall(".//*[@data-target]")
    script = """
        const seen = [], all = document.querySelectorAll("[data-target]");
        const note = () => seen.push(tip.hidden ? null : tip.firstChild.textContent.split(" ")[1]);
        const press = key => document.activeElement.dispatchEvent(
            new KeyboardEvent("keydown", {key, bubbles: true}));
        all[0].focus(), note();
        for (const key of ["ArrowRight", "Home", "ArrowLeft", "Escape"]) press(key), note();
        all[4].dispatchEvent(new Event("pointerover", {bubbles: true})), note();
        document.title = JSON.stringify(seen);"""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    source = Path("report.html").read_text(encoding="utf-8")
    source = source.replace("script-src", f"script-src 'sha256-{digest}'", 1)
    Path("driven.html").write_text(f"{source}<script>{script}</script>", encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND")
    shown = run(["chromium", *flags, "--user-data-dir=profile", Path("driven.html").resolve()])
    page = Page(shown.stdout)
    assert json.loads(page.root.find(".//title").text) == ["1", "2", "1", "1", None, "5"]
    names = [name.text for name in page.root.findall(".//*[@id='tip']//bdi")]
    assert names == [name for name, _ in json.loads(targets[4].get("data-target"))[-1]]


def test_without_a_tokenizer_tokens_are_ids():
    rows = write_output("out", top="all")
    page = report("out")
    assert "Tokens are shown as ids" in page.text
    assert page.table("Mass captured")[-1][:2] == ["50", "100.00%"]
    assert "not JSON: \\x1b[31m\\x7f\\x9b\\u202e" in page.text
    lines = {"".join(f" #{token}" for token in row.tokens) for row in rows}
    shown = {text(article.find("p")) for article in page.root.iter("article")}
    assert len(shown) == 8
    assert shown <= lines


def test_a_moved_model_can_be_named():
    model = shutil.copytree(TEACHER, "gone")
    llmbatch("--model", model, "--device=cpu", "-o", "out", write_jsonl("in.jsonl", RECORDS[2:3]))
    shutil.rmtree(model)
    assert "gone/tokenizer.json: No such file" in report("out").text
    assert RECORDS[2]["text"] in report("out", "--model", TEACHER).text
    write_output("other", tokenizer={"files": "0", "size": 50})
    said = package("report", "other", "--model", TEACHER, status=2)
    assert "has 958 tokens, and the job's had 50" in only_error(said)


@pytest.mark.parametrize(("left", "rows"), [([1], "3"), ([3], "0"), ([], "0")])
def test_an_unfinished_folder(left, rows, job):
    shutil.copytree(job, "out")
    for n, path in enumerate([*part_paths("out"), Path("out/_SUCCESS")]):
        if n not in left:
            path.unlink()
    page = report("out")
    assert f"{len(left)} of 4 parts" in page.text
    assert "The job is unfinished" in page.text
    assert page.total("Rows") == rows
    assert ("There are no rows" in page.text) == (rows == "0")


def test_a_long_row_is_abridged():
    labels = [-100] * 500 + [40] * 450 + [-100] * 50
    teacher_job("out", "--logprobs", 1, records=[{"input_ids": [40] * 1000, "labels": labels}])
    page = report("out")
    assert len(page.root.findall(".//*[@data-target]")) == 400
    assert re.findall(r"(\d+) tokens not shown", page.text) == ["380", "100"]


def test_a_large_folder_is_sampled_and_says_so(monkeypatch):
    rows = write_output("out", edges=range(0, 404, 4))
    for name, limit in {"_MOST_PARTS": 5, "_MOST_ROWS": 12, "_MOST_ENTRIES": 60}.items():
        monkeypatch.setattr(figures, name, limit)
    read, index = set(), Part.index
    spy = property(lambda part: read.add(part.number) or index.fget(part))
    monkeypatch.setattr(Part, "index", spy)
    page = report("out")
    assert len(read) <= 5
    assert len({number // 20 for number in read}) == len(read) > 2
    assert page.total("Rows") == str(len(rows))
    assert "The folder is large" in page.text
    assert "From a sample: 12 of 2,400 targets" in text(page.section("Mass captured"))
    assert "From a sample: 12 of 400 rows" in text(page.section("Finish reasons"))
    assert "From a sample: 5 of 100 rejects" in text(page.section("Rejects"))


def test_only_a_report_is_replaced(job):
    package("report", job, wrapper=[])
    first = Path("report.html").read_bytes()
    package("report", job)
    assert Path("report.html").read_bytes() == first
    Path("notes.html").write_text("<!DOCTYPE html>")
    assert "is not a report" in package("report", job, "-o", "notes.html", status=2)
    assert Path("notes.html").read_text() == "<!DOCTYPE html>"
    assert sorted(path.name for path in Path().iterdir()) == ["notes.html", "report.html"]
