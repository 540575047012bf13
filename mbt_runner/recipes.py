"""The paper's methods. Each says where traces come from, which are kept, how they change, and what training follows."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Recipe:
    traces: Literal["student", "teacher", "distilled", "synthesis"] | None = None
    """Who writes the traces that SFT trains on. `distilled` is the student after `distill`. No traces, no SFT."""
    rewrite: bool = False
    """The teacher rewrites them in five phases."""
    keep: Literal["all", "exact_match"] = "all"
    prune: Literal["tokenskip", "limopro"] | None = None
    grpo: bool = False
    system_prompt: bool = False
    """Evaluation adds the five-phase system prompt."""

    @property
    def in_five_phases(self) -> bool:
        """The traces are the teacher's final message, written with the gold answer in view."""
        return self.traces == "synthesis" or self.rewrite

    @property
    def trains(self) -> bool:
        return self.traces is not None or self.grpo


RECIPES = {
    "base": Recipe(),
    "prompt": Recipe(system_prompt=True),
    "grpo": Recipe(grpo=True),
    "rs": Recipe(traces="student", keep="exact_match"),
    "tokenskip": Recipe(traces="student", keep="exact_match", prune="tokenskip"),
    "distill": Recipe(traces="teacher", keep="exact_match"),
    "distill+grpo": Recipe(traces="teacher", keep="exact_match", grpo=True),
    "limopro": Recipe(traces="teacher", keep="exact_match", prune="limopro"),
    "mbt-s": Recipe(traces="synthesis", grpo=True),
    "mbt-s-sft": Recipe(traces="synthesis"),
    "mbt-r": Recipe(traces="student", rewrite=True, grpo=True),
    "mbt-r-sft": Recipe(traces="student", rewrite=True),
    "direct-r": Recipe(traces="teacher", rewrite=True),
    "distill-r": Recipe(traces="distilled", rewrite=True),
}


def name_of(recipe: Recipe, started_from: str) -> str:
    """The paper's name for a recipe. One that it lacks is a method with GRPO added."""
    return next((name for name, known in RECIPES.items() if known == recipe), f"{started_from}+grpo")
