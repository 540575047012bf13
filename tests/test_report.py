"""Ranks, layouts and formats."""

import csv
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from mbt_runner.report.files import as_csv, write_folder
from mbt_runner.report.grid import grids
from mbt_runner.report.latex import as_latex
from mbt_runner.report.markdown import as_markdown
from mbt_runner.report.panels import panels
from mbt_runner.report.results import Results
from mbt_stages.store import Store
from support import SPECS, compiled, lacking, mbt_run

ODD = ["=1% & {{x}} | y", r"[a] \b $c$ #d _e_ ^f ~g <i>h</i> --j *k*", "é 中"]


@pytest.fixture
def scoring(scripted):
    """Runs cells that each get this many of the 12 questions right, in this many tokens."""

    def run(outcomes, *changes, **options):
        bench, script = scripted(None, *changes, **options)
        for cell, (right, tokens) in zip(bench.experiment.cells, outcomes, strict=False):
            script.reply = lambda request, _, right=right, tokens=tokens: {
                "final": f"<answer>{'yes' if int(request.id[4:]) < right else 'no'}</answer>",
                "tokens": tokens,
            }
            bench.run(*cell.steps)
        return bench

    return run


def rows(*labels):
    """Methods that differ in nothing that a script can see, after base."""
    entries = [f"{{method: prompt, label: '{label}', decoding: {{top_k: {k}}}}}" for k, label in enumerate(labels, 1)]
    return f"methods=[base, {', '.join(entries)}]"


def test_best_second_and_within_noise(scoring):
    bench = scoring([(2, 10), (12, 10), (11, 5), (12, 200), (1, 10)], rows(*"abcd"), "metrics=[em, len, aes_em, degen]")
    [result] = bench.report().results

    def marks(metric):
        return [(found.rank, found.within_noise) for found in (row.values["test"][metric] for row in result.rows)]

    assert marks("em") == [(None, False), (1, False), (2, True), (1, False), (None, False)]
    assert [rank for rank, _ in marks("len")] == [2, 2, 1, None, 2]
    assert [rank for rank, _ in marks("aes_em")] == [None, 1, 2, None, None]
    assert set(marks("degen")) == {(None, False)}
    assert "| toy | b | <ins>91.67</ins>† <sub>[75.00, 100.00]</sub> | **5** <sub>[5, 5]</sub> |" in as_markdown(result)
    assert r"& {b} & \underline{91.67} & \textbf{5} &" in as_latex(result, bare=True)


def test_seeds_give_a_mean_and_a_spread(scoring):
    changes = [rows("a"), "metrics=[em, aes_em]", "seeds=[0, 1]"]
    outcomes = [(6, 10), (4, 10), (9, 5), (3, 20)]
    assert "toy/a/test em has 1 of 2 seeds" in scoring(outcomes[:3], *changes).report().results[0].notes
    table = list(csv.DictReader(as_csv(scoring(outcomes, *changes).report()).splitlines()))
    assert list(table[0]) == ["scale", "method", "dataset", "metric", "value", "low", "high", "n", "paper"]
    values = {row["metric"]: float(row["value"]) for row in table if row["method"] == "a"}
    # Seed 0: 0.5 + 3 * 0.5 = 2. Seed 1: -1 - 5 * 0.25 = -2.25.
    assert (values["em"], values["em_sd"], values["aes_em"]) == (50, pytest.approx(50 / 2**0.5, abs=1e-4), -0.125)


def test_the_papers_value_of_a_comparison_needs_the_papers_base(scoring):
    bench = scoring([(6, 10), (9, 5)], rows("a"), "metrics=[em, aes_em]")
    base, other = (cell.evaluations["test"].paper for cell in bench.experiment.cells)
    other |= {"em": 70.5, "aes_em": 1.5}
    assert [line.rpartition(",")[2] for line in as_csv(bench.report()).splitlines()[4:6]] == ["70.5", ""]
    base["em"] = 50
    assert "(1.50)" in as_markdown(bench.report().results[0])


def test_a_row_is_compared_with_its_own_tables_base_that_decodes_as_it_does(scoring, tmp_path):
    greedy = "decoding: {temperature: 0}"
    (tmp_path / "a.yaml").write_text(f"extends: toy.yaml\nmethods: [{{method: base, label: greedy, {greedy}}}]")
    (tmp_path / "b.yaml").write_text("extends: toy.yaml\nmethods: [base, prompt]")
    both = f"[base, {{method: base, label: greedy, {greedy}}}, {{method: prompt, label: p, {greedy}}}]"
    (tmp_path / "c.yaml").write_text(f"extends: toy.yaml\nmethods: {both}")
    (tmp_path / "all.yaml").write_text("include: [a.yaml, b.yaml, c.yaml]\nmetrics: [aes_em]")
    _, b, c = scoring([(3, 10), (6, 10), (12, 10), (12, 10)], spec=tmp_path / "all.yaml").report().results
    assert [[row.values["test"]["aes_em"].value for row in result.rows] for result in (b, c)] == [[0, 3], [0, 0, 9]]
    assert (b.notes, c.notes) == ([], ["p is compared with greedy"])


def test_a_judge_that_rejects_exact_matches_is_pointed_out(scripted):
    def reply(request, _):
        return {"final": '{"verdict": "incorrect"}' if request.json_schema else "<answer>yes</answer>"}

    [result] = scripted(reply, "methods=[base]")[0].run().report().results
    assert result.notes == ["toy/base/test/judge called 12 of 12 exact matches wrong. Check the judge"]


@pytest.fixture
def odd_report(scoring):
    return scoring([(6, 10)] * 4, rows(*ODD), "metrics=[em, aes_em]", f"title='{ODD[0]}'").report()


def test_labels_stay_text_in_csv_and_markdown(odd_report):
    labels = {row["method"] for row in csv.DictReader(as_csv(odd_report).splitlines())}
    assert labels == {"base", f"'{ODD[0]}", *ODD[1:]}
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(as_markdown(odd_report.results[0]))
    texts = [t.children[0].content for t in tokens if t.children and [c.type for c in t.children] == ["text"]]
    assert [text for text in texts if text in ODD] == [ODD[0], *ODD]


def test_labels_stay_text_in_latex_and_figures(odd_report, tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        lacking("latex", "needs pdflatex, with booktabs, and pdftotext")
    with pytest.warns(UserWarning, match="missing from font"):
        write_folder(odd_report, tmp_path)
    subprocess.run(["pdflatex", "-halt-on-error", "report.tex"], cwd=tmp_path, input=b"", check=True)
    text = subprocess.check_output(["pdftotext", "-layout", "report.pdf", "-"], cwd=tmp_path, text=True)
    assert text.count(ODD[0]) == 3  # the caption, the row and the legend
    assert text.count(r"[a] \b $c$ #d") == text.count("<i>h</i> --j *k*") == 2
    assert "[U+4E2D]" in text


@pytest.mark.parametrize(
    ("name", "headings", "above", "sections"),
    [
        ("table1", "Scale Method", "hotpotqa musique 2wiki", [8] * 3),
        ("table2", "Method", "0.6b 1.7b 4b", [8]),
        ("table3", "Scale Group Method", "musique", [2, 4]),
        ("tableA1", "Scale Method", "musique", [4]),
        ("tableA6", "Dataset Scale Method", "", [3] * 9),
        ("tableA7", "Scale Method lr batch", "musique 2wiki hotpotqa", [7]),
        ("tableA9", "Scale Method SFT GRPO", "musique 2wiki hotpotqa", [6] * 3),
    ],
)
def test_tables_are_laid_out_as_in_the_paper(tmp_path, name, headings, above, sections):
    [result] = Results(Store(tmp_path), compiled(SPECS / f"{name}.yaml")).report().results
    [grid] = grids(result, bare=True)
    assert (" ".join(grid.headings), " ".join(dict.fromkeys(c.above for c in grid.columns))) == (headings, above)
    assert [len(section) for section in grid.sections] == sections


def test_a_users_spec_gets_the_tables_and_figures_that_its_metrics_allow(scoring):
    metrics = "em, f1, aes_em, aes_f1, degen, len, len_valid, substring_correct"
    [result] = scoring([(6, 10), (9, 5)], rows("a"), f"metrics=[{metrics}]", "judge=null").report().results
    assert [len(grid.columns) for grid in grids(result)] == [5, 3, 1]
    assert [panel.label for panel in panels(result)] == ["AES EM", "AES F1"]


def test_a_spec_that_was_never_applied_is_reported_from_shared_steps(scoring, tmp_path):
    scoring([(6, 10), (9, 5)], "methods=[base, prompt]", "metrics=[em]")
    (tmp_path / "new.yaml").write_text("extends: toy.yaml\nmethods: [base, prompt, grpo]\nmetrics: [em, aes_em]")
    result = mbt_run("report", "new.yaml", "--store", "store", "--bare", cwd=tmp_path)
    assert [line.split()[1:] for line in result.stdout.splitlines() if line.startswith("toy")] == [
        ["base", "50.00+", "0.00"],
        ["prompt", "75.00*", "2.00*"],
        ["grpo", "-", "-"],
    ]
    assert "--out DIR` draws the figures" in result.stderr
