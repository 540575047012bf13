"""One scale, method and seed, with every setting resolved."""

from dataclasses import dataclass, field

from mbt_runner.experiment import ViewRow
from mbt_runner.recipes import RECIPES, Recipe
from mbt_runner.spec.methods import MethodEntry
from mbt_runner.spec.models import ModelSpec, TeacherSpec, TracesSpec
from mbt_runner.spec.sections import GrpoSpec, LimoProOptions, Prompts, TokenSkipOptions
from mbt_stages.engines.interface import Decoding
from mbt_stages.phases import Phases
from mbt_stages.stages.sft import SftOptions

SECTIONS = ("decoding", "drafts", "tokenskip", "limopro", "sft", "grpo")


def _rewrites(recipe: Recipe, is_imported: bool) -> bool:
    return recipe.rewrite and not recipe.skips_rewrite(is_imported)


def _teacher_writes(recipe: Recipe, is_imported: bool) -> bool:
    return _rewrites(recipe, is_imported) or (
        recipe.traces in ("teacher", "synthesis", "distilled") and not is_imported
    )


def sections_used(recipe: Recipe, is_imported: bool, teacher: TeacherSpec | None) -> list[str]:
    drafts = recipe.traces in ("student", "distilled") and not is_imported
    drafts |= bool(teacher and teacher.is_student and _teacher_writes(recipe, is_imported))
    used = {"decoding": True, "drafts": drafts, "sft": recipe.traces, "grpo": recipe.grpo, recipe.prune: True}
    return [section for section in SECTIONS if used.get(section)]


@dataclass(frozen=True)
class Cell:
    scale: str
    label: str
    seed: int
    student: ModelSpec
    start: "Cell | None"
    """Its tuned model stands for the student's weights."""
    imported: TracesSpec | None
    recipe: Recipe
    drop_leaks: bool
    teacher: TeacherSpec | None
    phases: Phases
    prompts: Prompts
    decoding: Decoding
    drafts: Decoding
    tokenskip: TokenSkipOptions
    limopro: LimoProOptions
    sft: SftOptions
    grpo: GrpoSpec
    metrics: dict[str, list[str]] = field(compare=False)
    """By dataset."""
    row: ViewRow = field(compare=False)
    entry: MethodEntry = field(compare=False)

    @property
    def name(self) -> str:
        return f"{self.scale}/{self.label}" + (f"/seed{self.seed}" if self.seed else "")

    @property
    def lineage(self) -> list["Cell"]:
        """The cells that it starts from, and then itself."""
        return [*(self.start.lineage if self.start else ()), self]

    @property
    def is_base(self) -> bool:
        return self.recipe == RECIPES["base"] and not (self.start or self.entry.model)

    @property
    def sections(self) -> list[str]:
        return sections_used(self.recipe, bool(self.imported), self.teacher)

    @property
    def rewrites(self) -> bool:
        return _rewrites(self.recipe, bool(self.imported))

    @property
    def uses_teacher(self) -> bool:
        return _teacher_writes(self.recipe, bool(self.imported)) or self.recipe.prune == "limopro"

    @property
    def prompts_used(self) -> list[str]:
        """Apart from those that judge it."""
        recipe = self.recipe
        used = {
            "student": True,
            "metacognitive": recipe.system_prompt,
            "synthesize": recipe.traces == "synthesis" and not self.imported,
            "solve": self.rewrites,
            "rewrite": self.rewrites,
            "tokenskip": recipe.prune == "tokenskip",
            "segment": recipe.prune == "limopro",
        }
        return [name for name, is_used in used.items() if is_used]

    @property
    def follows_phases(self) -> bool:
        """One of its prompts is there to ask for them."""
        return not {"synthesize", "rewrite", "metacognitive"}.isdisjoint(self.prompts_used)
