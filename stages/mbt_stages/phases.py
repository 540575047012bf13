"""The phases of a trace. Prompts, the MQI rubric and its columns are all made from one list of them."""

from typing import NamedTuple

MAX_PHASES = 12


class Phase(NamedTuple):
    number: int
    """Of its metric, such as `phase2`. It stays when another phase is dropped."""
    key: str
    name: str
    task: str


Phases = tuple[Phase, ...]
PHASES: Phases = (
    Phase(
        1,
        "understanding",
        "Understanding and filtering",
        "restate what is asked, and set aside any document or detail that does not bear on it",
    ),
    Phase(
        2, "planning", "Planning", "break the question into smaller ones, and decide the order in which to answer them"
    ),
    Phase(
        3,
        "execution",
        "Execution and monitoring",
        "work through the plan, and ask after each step whether the evidence supports it",
    ),
    Phase(
        4,
        "correction",
        "Self-correction",
        "look for a slip or an unsupported assumption, and if there is one, name it and repair it",
    ),
    Phase(
        5,
        "verification",
        "Verification",
        "test the conclusion against the other candidates and against every condition in the question",
    ),
)
PHASE_COLUMNS = [f"phase{number}" for number in range(1, MAX_PHASES + 1)]
