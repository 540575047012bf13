"""The paper's methods. Each says where traces come from, which are kept, how they change, and what training follows."""

from dataclasses import dataclass
from typing import Literal

PRUNINGS = ("tokenskip", "limopro")


@dataclass(frozen=True)
class Recipe:
    """A filter or a change is a built-in one's name, or a user's `file.py:function`."""

    traces: Literal["student", "teacher", "distilled", "synthesis", "file"] | None = None
    """Who writes the traces that SFT trains on. `distilled` is the student after `distill`. No traces, no SFT."""
    filters: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()
    final_filters: tuple[str, ...] = ()
    grpo: bool = False
    system_prompt: bool = False
    """Evaluation adds the five-phase system prompt."""

    @property
    def parts(self) -> tuple[str, ...]:
        return *self.filters, *self.changes, *self.final_filters

    @property
    def keep(self) -> Literal["all", "exact_match", "wrong"]:
        return "exact_match" if "exact_match" in self.filters else "wrong" if "wrong" in self.filters else "all"

    @property
    def rewrite(self) -> bool:
        return "rewrite" in self.changes

    def skips_rewrite(self, is_imported: bool) -> bool:
        """Traces that are imported for a method which rewrites are finished rewrites."""
        return is_imported and self.rewrite and self.traces not in ("file", "synthesis")

    @property
    def prune(self) -> str | None:
        return next((change for change in self.changes if change in PRUNINGS), None)

    @property
    def in_five_phases(self) -> bool:
        """The traces are the teacher's final message, written with the gold answer in view."""
        return self.traces == "synthesis" or self.rewrite

    @property
    def trains(self) -> bool:
        return self.traces is not None or self.grpo


_RIGHT, _REWRITE = ("exact_match",), ("rewrite",)
RECIPES = {
    "base": Recipe(),
    "prompt": Recipe(system_prompt=True),
    "grpo": Recipe(grpo=True),
    "rs": Recipe("student", filters=_RIGHT),
    "tokenskip": Recipe("student", filters=_RIGHT, changes=("tokenskip",)),
    "distill": Recipe("teacher", filters=_RIGHT),
    "distill+grpo": Recipe("teacher", filters=_RIGHT, grpo=True),
    "limopro": Recipe("teacher", filters=_RIGHT, changes=("limopro",)),
    "mbt-s": Recipe("synthesis", grpo=True),
    "mbt-s-sft": Recipe("synthesis"),
    "mbt-r": Recipe("student", changes=_REWRITE, grpo=True),
    "mbt-r-sft": Recipe("student", changes=_REWRITE),
    "direct-r": Recipe("teacher", changes=_REWRITE),
    "distill-r": Recipe("distilled", changes=_REWRITE),
}


def name_of(recipe: Recipe, started_from: str) -> str:
    """The paper's name for a recipe. One that it lacks is a method with GRPO added."""
    return next((name for name, known in RECIPES.items() if known == recipe), f"{started_from}+grpo")
