"""Targets that need no clock. The timed ones are for `python -m benchmarks`."""

import json
import subprocess
import sys

from support import ROOT


def test_the_page_of_table_1_at_the_papers_size_stays_within_its_limits():
    command = [sys.executable, "-m", "benchmarks", "page", "--small", "--json"]
    size, memory = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert (1 < size["ratio"] < 2, memory["ratio"] > 1) == (True, True)


def test_the_schedule_meets_its_targets_and_a_missing_cluster_is_no_measurement():
    command = ["env", "MBT_TEST_IMAGE=", sys.executable, "-m", "benchmarks", "schedule", "hand-off", "--json"]
    *simulated, absent = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert len(simulated) == 7
    assert [figure["name"] for figure in simulated if figure["ratio"] < figure["target"]] == []
    assert (absent["ratio"], absent["target"]) == (None, 2)
