"""The HTML report, in a real browser with no network."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from mbt_runner.report.html import as_html
from support import Bench, Script, lacking, mbt_run, write_jsonl, write_toy_spec

MARKUP = '</script><script>document.title = "ran"</script><img src=x onerror="document.title = 1"> <!--traces--> &lt;'
RIGHT, WRONG = "<answer>Larkgate</answer>", "<answer>Yarmere</answer>"
BASE = [
    {"reasoning": f"First {MARKUP}\n\nIt is Larkgate.\n\nWait, no.", "final": WRONG},
    {"reasoning": "Again. " * 300, "cut_off": True},
    {"reasoning": "Plainly Larkgate.", "final": RIGHT},
    {"reasoning": "No idea.", "final": WRONG},
]
TUNED = [{"reasoning": "It is Larkgate.", "final": final} for final in (RIGHT, RIGHT, WRONG, WRONG)]


def bench_with(folder, toy_model, reply, *changes, rows=4):
    spec, script = write_toy_spec(folder, toy_model), Script(reply)
    asked = [
        {"id": i, "question": f"Question {i} {MARKUP}", "answer": "Larkgate", "context": MARKUP} for i in range(rows)
    ]
    write_jsonl(folder / "test.jsonl", asked)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mbt_stages.worker.Worker._start_engine", lambda *_: script)
        bench = Bench(folder / ".mbt", spec, *changes).run()
    assert not bench.failures()
    return bench


def reply(request, _):
    text = request.messages[-1]["content"]
    if not request.json_schema:
        if request.id.isdigit():
            return {"tokens": 9, **(TUNED if text.endswith("tuned") else BASE)[int(request.id)]}
        return {"final": "yes <b>rewritten</b>" if "<draft>" in text else "no <answer>no</answer>"}
    fields = list(request.json_schema["properties"])
    labels = dict(zip(fields, ("progress", "verification", "redundant"), strict=False))
    reached = 2 if "[p2] It is Larkgate" in text else int("[p1] No idea" not in text)
    return {"final": json.dumps(labels | {"reached": reached})}


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        lacking("browser", "needs chromium on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    context, problems = browser.new_context(offline=True, viewport={"width": 1280, "height": 900}), []

    def open_page(html):
        (file := tmp_path / "report.html").write_text(html, encoding="utf-8")
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    context.close()
    assert problems == []


@pytest.fixture(scope="module")
def html(tmp_path_factory, toy_model):
    folder = tmp_path_factory.mktemp("page")
    (folder / "tuned.jinja").write_text("{{ question }} tuned")
    row = f"{{method: mbt-r, label: '<i>tuned</i>', prompts: {{student: {folder}/tuned.jinja}}, sft: {{epochs: 1}}}}"
    changes = [f"methods=[base, {row}]", f"judge={toy_model}", "metrics=[em, arrival, redundancy]"]
    bench_with(folder, toy_model, reply, *changes)
    return mbt_run("report", "toy", "--format", "html", cwd=folder).stdout


def test_what_a_model_or_a_user_wrote_shows_as_text(show, html):
    page = show(html)
    expect(page.locator("#question h3")).to_have_text(f"Question 0 {MARKUP}")
    expect(page.locator("#columns .trace p").first).to_have_text(f"First {MARKUP}")
    expect(page.locator("#columns footer")).to_have_text([WRONG, RIGHT])
    expect(page.locator("#rewrites details[open] .trace p")).to_have_text(
        ["no <answer>no</answer>", "yes <b>rewritten</b>"]
    )
    expect(page.locator("#results td.label").last).to_have_text("<i>tuned</i>")
    assert (page.title(), page.locator("main script, answer, img[src=x]").count()) == ("toy", 0)


def test_tables_figures_curves_and_costs(show, html):
    page = show(html)
    expect(page.locator("#results tbody tr").last.locator("td").nth(2)).to_have_text("50.00[0.00, 100.00]")
    for section in ("results", "length", "training"):
        assert page.locator(f"#{section} img").evaluate("image => image.naturalWidth") > 300
    expect(page.locator("#costs")).to_contain_text(re.compile(r"took \d+\.\d\d GPU-minutes"))
    if folder := os.environ.get("MBT_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, "page.png"), full_page=True)


def test_paragraphs_have_the_judges_colours_and_the_answer_is_marked(show, html):
    parts = show(html).locator("#columns .trace").first.locator("> *")
    expect(parts).to_have_class(["progress", "verification", "reached", "redundant"])
    colours = parts.evaluate_all("parts => parts.map(part => getComputedStyle(part).backgroundColor)")
    assert len(set(colours)) == 4


@pytest.mark.parametrize(("chosen", "questions"), [("lost", [0, 2, 3]), ("degenerate", [1]), ("a", [2]), ("b", [0, 1])])
def test_each_filter_lists_its_questions(show, html, chosen, questions):
    page = show(html)
    page.select_option("#filter", chosen)
    expect(page.locator("#questions option")).to_have_text([re.compile(f"^Question {n} ") for n in questions])
    expect(page.locator("#count")).to_contain_text(f"{len(questions)} of 4 questions match")
    expect(page.locator("#question h3")).to_contain_text(f"Question {questions[0]} ")


def test_methods_and_questions_can_be_chosen(show, html):
    page = show(html)
    page.select_option("#filter", "lost")
    page.get_by_label("Method B").select_option(label="toy base")
    expect(page.locator("#questions option")).to_have_count(1)
    page.select_option("#filter", "all")
    page.fill("#search", "question 2")
    expect(page.locator("#columns footer")).to_have_text([RIGHT, RIGHT])


def test_a_large_run_is_sampled_says_so_and_keeps_its_rare_failures(show, toy_model, tmp_path, monkeypatch):
    def noise(request, _):
        text = f"{random.Random(request.id).randbytes(2000).hex()}\n\n"
        rare = {"7": {"cut_off": True}, "300": {"reasoning": f"{text}So Larkgate.", "final": WRONG}}
        return {"reasoning": text, "tokens": 1000, **rare.get(request.id, {"final": RIGHT})}

    bench = bench_with(tmp_path, toy_model, noise, "methods=[base]", rows=400)
    monkeypatch.setattr("mbt_runner.report.html.MAX_BYTES", 300_000)
    page = show(html := as_html(bench.store, bench.experiment))
    assert 250_000 < len(html.encode()) <= 300_000
    expect(page.locator("#count")).to_contain_text(re.compile(r"400 questions\. This file holds a sample of \d\d,"))
    for chosen, question in (("degenerate", 7), ("lost", 300)):
        page.select_option("#filter", chosen)
        expect(page.locator("#question h3")).to_contain_text(f"Question {question} ")
    expect(page.locator(".reached")).to_contain_text("first mentioned")


def test_a_run_that_has_not_begun_says_so(show, toy_spec, tmp_path):
    bench = Bench(tmp_path / "store", toy_spec)
    page = show(as_html(bench.store, bench.experiment))
    expect(page.locator(".warning")).to_contain_text("0 of 9 steps")
    expect(page.locator("#no-traces")).to_be_visible()
