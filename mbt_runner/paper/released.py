"""The traces that the paper's authors released on the Hugging Face hub."""

from mbt_runner.recipes import Recipe
from mbt_runner.spec.models import TracesSpec

STUDENTS = {"Qwen/Qwen3-0.6B": "0.6b", "Qwen/Qwen3-1.7B": "1.7b", "Qwen/Qwen3-4B": "4b", "Qwen/Qwen3-8B": "8b"}
"""The paper's, and its names for their scales. It trains all but the last."""
TRAINED = list(STUDENTS)[:-1]


def released_traces(recipe: Recipe, student: str) -> TracesSpec | None:
    """None where the traces depend on the student, and the authors did not train this one."""
    if recipe.traces == "synthesis":
        name, config, column = "mbt-s-gpt-oss-120b", "hotpotqa", "synthesized_trace"
    elif recipe.traces == "teacher" or student in TRAINED:
        config = "gpt-oss-120b-high" if recipe.traces == "teacher" else student.removeprefix("Qwen/")
        rewrites = "distill-r-hotpotqa" if recipe.traces == "distilled" else "mbt-r-hotpotqa"
        name, column = (rewrites, "refined_trace") if recipe.rewrite else ("rollouts-hotpotqa", "response")
    else:
        return None
    return TracesSpec(hub=f"metacognitive-behavioral-tuning/{name}", config=config, split="train", column=column)
