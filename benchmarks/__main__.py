"""Runs benchmarks, and prints each figure beside its target. A higher ratio is always better."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.figure import Figure
from mbt_runner.runtimes.local import KEEP_FREED_MEMORY

SUITES = {
    "grpo-update": "training:grpo_update",
    "grpo-step": "training:grpo_step",
    "sft": "training:sft_update",
    "transformers": "generation:on_transformers",
    "vllm": "generation:on_vllm",
    "judging": "judging:judging",
    "schedule": "scheduling:schedule",
    "hand-off": "hand_off:hand_off",
    "commands": "commands:commands",
    "scale": "scale:scale",
    "page": "scale:page",
}


def _line(figure: Figure) -> str:
    if figure.ratio is None:
        return f"{'':4}  {'-':>6}  {figure.target:>5.2f}  {figure.name}: not measured, {figure.detail}"
    verdict = "met" if figure.ratio >= figure.target else "MISS"
    return f"{verdict:4}  {figure.ratio:>6.2f}  {figure.target:>5.2f}  {figure.name}: {figure.detail}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--json", action="store_true", help="print a list of name, ratio, target and detail")
    parser.add_argument("--small", action="store_true", help="leave out the large inputs")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(sorted(unknown))}. Choose from {', '.join(SUITES)}")
    os.environ.update(KEEP_FREED_MEMORY, HF_HUB_DISABLE_PROGRESS_BARS="1", TRL_EXPERIMENTAL_SILENCE="1")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # one GPU a side
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # trainers and engines print, also from other processes
    print(f"{'':4}  {'ratio':>6}  target", file=sys.stderr if arguments.json else results)
    figures = []
    for suite in arguments.suites or SUITES:
        module, function = SUITES[suite].split(":")
        with TemporaryDirectory() as folder:
            for figure in getattr(import_module(f"benchmarks.{module}"), function)(Path(folder), not arguments.small):
                figures.append(figure)
                print(_line(figure), file=sys.stderr if arguments.json else results)
    if arguments.json:
        print(json.dumps([asdict(figure) for figure in figures], indent=2), file=results)


if __name__ == "__main__":
    main()
