"""`specs/all.yaml` under `small/all.yaml`: every method and metric, with real models on real rows."""

import csv
import json
import shutil
import subprocess

import pytest

from conftest import downloaded
from mbt_runner.recipes import RECIPES
from mbt_runner.report.metrics import METRICS
from mbt_stages.phases import PHASE_COLUMNS
from models import JUDGE, LLMLINGUA, STUDENT
from support import ROOT, Bench, lacking, mbt_run, read_jsonl, write_jsonl

SPEC = ROOT / "tests/small/all.yaml"
TABLES = ["table1", "table2", "table3", *(f"tableA{number}" for number in range(1, 10))]
FIGURES = ["figure1", "figure3", "figureA2", "figureA3", "figureA4"]
ANSWERABLE = ("2hop__79875_72187", "2hop__142443_768138", "2hop__374495_68633")


def easy_rows(data):
    """The filters need right answers, and AES a base that scores, so these are rows of which it gets some right."""

    def yes(file):
        return [row for row in json.loads((data / file).read_text()) if row["answer"] == "yes"]

    musique = read_jsonl(data / "musique/ans_dev.jsonl")
    musique = musique[:2] + [row for row in musique if row["id"] in ANSWERABLE]
    for row in musique:  # the prompt shows only the first passage
        last_hop = row["question_decomposition"][-1]["paragraph_support_idx"]
        row["paragraphs"].sort(key=lambda paragraph, last_hop=last_hop: paragraph["idx"] != last_hop)
    return {
        "hotpotqa-train": [yes("hotpotqa/train.json")[index] for index in (1, 2, 3, 8)],
        "hotpotqa": yes("hotpotqa/dev_distractor.json")[3:8],
        "2wiki": yes("2wiki/dev.json")[:5],
        "musique": musique,
    }


@pytest.fixture(scope="module")
def out(shared, tmp_path_factory):
    for model in (STUDENT, JUDGE, LLMLINGUA):
        downloaded(model)
    folder = tmp_path_factory.mktemp("paper")
    paths = {name: write_jsonl(folder / f"{name}.jsonl", rows) for name, rows in easy_rows(shared / "data").items()}
    bench = Bench(folder / ".mbt", SPEC, *(f"datasets.{name}.path={path}" for name, path in paths.items())).run()
    assert not bench.failures()
    result = mbt_run("report", "all", "--out", "out", "--format", "html", cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder / "out"


@pytest.mark.timeout(1500)
def test_every_method_and_metric_has_a_value_inside_its_interval(out):
    with (out / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["method"] for row in rows} >= set(RECIPES)
    assert {row["metric"] for row in rows} == METRICS.keys() - PHASE_COLUMNS[5:]
    assert all(float(row["low"]) <= float(row["value"]) <= float(row["high"]) for row in rows)
    assert not any(row["paper"] for row in rows)
    assert len({tuple(row.values())[:4] for row in rows if row["metric"] == "em"}) == 3 * (3 * 11 + 6) + 1


def test_every_table_and_figure_comes_out(out):
    assert {path.stem for path in (out / "tables").iterdir()} == {*TABLES, *FIGURES}
    for name in FIGURES:
        assert (out / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (out / f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
    assert (out / "report.md").read_text().count("\n## ") + 1 == len(TABLES + FIGURES)
    assert (out / "report.html").read_text().count("<img ") == len(list(out.glob("figures/*.png"))) + 2


def test_the_latex_compiles(out):
    if not shutil.which("pdflatex"):
        lacking("latex", "needs pdflatex, with booktabs")
    run = subprocess.run(["pdflatex", "-halt-on-error", "report.tex"], cwd=out, capture_output=True, input=b"")
    assert run.returncode == 0, run.stdout.decode(errors="replace")[-2000:]
    assert b"Overfull" not in run.stdout
