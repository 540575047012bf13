"""The shipped specs and the report's arithmetic, against the paper's own tables."""

import csv
import json
import os
from collections import Counter

import numpy as np
import pytest

from mbt_runner.report.measure import Measured, Statistic, against_base
from mbt_runner.schedule import simulate
from support import EIGHT_GPUS, SPECS, compiled, mbt_run

UNCOMPARABLE = ("accuracy", "len_incorrect")


@pytest.fixture(scope="module")
def reported(shared):
    with (shared / "paper/reported.csv").open() as file:
        return [{**row, "value": float(row["value"])} for row in csv.DictReader(file)]


def place(row):
    return row["scale"], row["method"], row["dataset"], row["metric"]


def test_the_plan_of_all_has_every_cell_of_the_paper_once(reported, tmp_path):
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    plan = json.loads(mbt_run("plan", SPECS / "all.yaml", "--json", env=env, cwd=tmp_path).stdout)
    cells = [(cell["scale"], cell["method"]) for cell in plan["cells"]]
    assert len(cells) == len(set(cells))
    assert set(cells) >= {place(row)[:2] for row in reported}
    assert sorted(name for job in plan["jobs"] for name in job["steps"]) == sorted({s["name"] for s in plan["steps"]})


def test_all_is_the_work_of_its_parts_and_no_more():
    whole = compiled(SPECS / "all.yaml")
    parts = [compiled(SPECS / f"{view.name}.yaml") for view in whole.views]
    assert whole.steps.keys() == {key for part in parts for key in part.steps}
    assert whole.views == [part.views[0] for part in parts]
    stages = Counter(step.stage for step in whole.steps.values())
    # At three scales: eight sets of traces, and four starts for GRPO. Table A7 adds five runs of SFT.
    assert (stages["sft"], stages["grpo"], stages["prune"]) == (3 * 8 + 5, 3 * 4, 3 + 1)
    starts = Counter(
        job.model.weights.name for job in simulate([whole.wanted_steps()], set(), "mbt", EIGHT_GPUS.pools) if job.model
    )
    assert (starts["openai/gpt-oss-120b"], starts["google/gemma-4-31B-it"]) == (2, 1)


def test_after_table1_table2_needs_no_step():
    assert compiled(SPECS / "table2.yaml").steps.keys() <= compiled(SPECS / "table1.yaml").steps.keys()


def test_each_tables_spec_has_the_papers_cells_with_its_values_beside_them(reported):
    for table in {row["table"] for row in reported}:
        experiment = compiled(SPECS / f"table{table}.yaml")
        [view], cells = experiment.views, {cell.identity[:2]: cell for cell in experiment.cells}
        ours = {
            (row.scale, row.method, dataset, metric): cells[row.scale, row.method]
            .evaluations[dataset]
            .paper.get(metric)
            for row in view.rows
            if not row.hidden
            for dataset in view.datasets
            for metric in view.metrics
            if metric != "no_answer" and not (table in ("A1", "A2", "A3") and metric == "llm")
        }
        theirs = [row for row in reported if row["table"] == table and row["metric"] != "accuracy"]
        assert ours == {place(row): None if row["metric"] in UNCOMPARABLE else row["value"] for row in theirs}, table


def with_paper_values(*changes, spec="table1"):
    cells = compiled(SPECS / f"{spec}.yaml", "scales=[4b]", *changes).cells
    return {cell.method: cell.evaluations["musique"].paper for cell in cells if cell.evaluations["musique"].paper}


@pytest.mark.parametrize(
    ("change", "lose"),
    [
        ("sft={gpus: 2, micro_batch_tokens: 4096}", ""),
        ("students.4b={revision: abc, gpus: 2}", ""),
        ("seeds=[3]", ""),
        ("datasets.hotpotqa.limit=100", ""),
        ("grpo.steps=10", "grpo mbt-s mbt-r"),
        ("teacher.reasoning_effort=low", "limopro mbt-s mbt-r"),
        ("drafts.max_tokens=1000", "rs tokenskip mbt-r"),
        ("drop_leaks=true", "mbt-s mbt-r"),
        ("tokenskip.ratio=0.5", "tokenskip"),
        (f"prompts.rewrite={SPECS}/demo/rewrite.jinja", "mbt-r"),
        ("sft.learning_rate=1e-5", "rs tokenskip limopro mbt-s mbt-r"),
        ("datasets.hotpotqa-train.limit=100", "grpo rs tokenskip limopro mbt-s mbt-r"),
        ("datasets.musique.limit=100", None),
        ("students.4b=Qwen/Qwen3-4B-Base", None),
        ("students.4b.quantization=fp8", None),
        ("decoding.temperature=0", None),
        ("scorer=musique", None),
    ],
)
def test_the_papers_value_is_given_only_for_the_papers_set_up(change, lose):
    assert with_paper_values(change).keys() == (set() if lose is None else with_paper_values().keys() - {*lose.split()})


def test_the_papers_value_follows_what_is_run_and_not_its_name():
    assert with_paper_values("methods=[{method: rs, label: mbt-s}]")["mbt-s"]["em"] == 37.53
    assert with_paper_values("students.4b=Qwen/Qwen3-0.6B")["base"]["em"] == 13.36
    assert {"em", "llm", "aes_llm"} & with_paper_values("judge=lab/other")["rs"].keys() == {"em"}
    assert not with_paper_values("methods=[{method: rs, traces: {hub: lab/mine, split: train}}]")


def test_the_released_table_starts_no_teacher():
    steps = compiled(SPECS / "table1-released.yaml").steps.values()
    assert not any("gpt-oss" in step.model.weights.name for step in steps if step.model)
    imports = [step.settings for step in steps if step.stage == "import"]
    assert {(s["hub"].partition("/")[2], s["config"], s["column"]) for s in imports} == {
        ("mbt-s-gpt-oss-120b", "hotpotqa", "synthesized_trace"),
        *(("mbt-r-hotpotqa", f"Qwen3-{size}", "refined_trace") for size in ("0.6B", "1.7B", "4B")),
        *(("rollouts-hotpotqa", f"Qwen3-{size}", "response") for size in ("0.6B", "1.7B", "4B")),
    }
    assert with_paper_values(spec="table1-released").keys() == with_paper_values().keys() - {"limopro"}


@pytest.mark.parametrize(("metrics", "count"), [(("aes_em", "aes_f1", "aes_llm"), 246), (("mqi",), 24)])
def test_the_papers_accuracies_and_lengths_give_its_derived_values(reported, metrics, count):
    measured = {}
    for row in reported:
        statistics = measured.setdefault(place(row)[:3], {"level_per_token": Statistic(np.zeros(1), 1)})
        statistics[row["metric"]] = Statistic(np.array([row["value"]]), 1)
    derived = {place(row): row["value"] for row in reported if row["metric"] in metrics}
    assert len(derived) == count
    for (scale, method, dataset, metric), value in derived.items():
        own, base = (Measured(measured[scale, name, dataset], None) for name in (method, "base"))
        assert against_base(own, base)[metric].draws[0] == pytest.approx(value, abs=0.01)
