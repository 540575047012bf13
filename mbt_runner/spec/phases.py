"""A spec's changes to the five phases."""

from typing import Annotated, Any

from pydantic import BeforeValidator, StringConstraints

from mbt_runner.spec.problems import Location, SpecError
from mbt_stages.errors import suggest
from mbt_stages.phases import MAX_PHASES, PHASES, Phase, Phases
from mbt_stages.settings import Settings

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class PhaseChange(Settings):
    """Changes a phase, or adds one under a new key. Text alone is its `task`, and `false` drops it."""

    name: _Text | None = None
    """As prompts call it."""
    task: _Text | None = None
    """What a reader does in it, such as "list what is not yet known"."""
    before: Annotated[str, StringConstraints(to_lower=True)] | None = None
    """The key of the phase that follows it. Default: where it was, or last."""


def _change(value: Any) -> Any:
    return {"task": value} if isinstance(value, str) else None if value is False else {} if value is True else value


PhaseChanges = dict[
    Annotated[str, BeforeValidator(str.lower)],
    Annotated[PhaseChange | None, BeforeValidator(_change, json_schema_input_type=bool | str | PhaseChange | None)],
]


def changed(phases: Phases, changes: PhaseChanges, where: Location) -> Phases:
    own = {phase.key: phase for phase in phases}
    known = {phase.key: phase for phase in PHASES} | own
    for key, change in changes.items():
        if key not in known and not (change and change.name and change.task):
            raise SpecError(
                (*where, key), f"unknown phase. {suggest(key, known)} A new one needs a `name` and a `task`."
            )
        if change is None:
            own.pop(key, None)
            continue
        if change.task and change.task.lower() in ("no", "off", "none", "drop", "false"):
            raise SpecError((*where, key), "this would be its task. To drop a phase, write `false`.")
        old = known.setdefault(key, Phase(max(phase.number for phase in known.values()) + 1, key, "", ""))
        if old.number > MAX_PHASES:
            raise SpecError((*where, key), f"a spec may add {MAX_PHASES - len(PHASES)} phases. Change others instead.")
        own[key] = old._replace(name=change.name or old.name, task=(change.task or old.task).removesuffix("."))
    order = [phase.key for phase in phases if phase.key in own]
    for key in [key for key in own if key not in order]:  # a new one goes last, and a dropped one back to its place
        order.insert(sum(own[other].number < own[key].number for other in order), key)
    for key, change in changes.items():
        if change and change.before:
            order.remove(key)
            if change.before not in order:
                raise SpecError((*where, key, "before"), f"unknown phase. {suggest(change.before, order)}")
            order.insert(order.index(change.before), key)
    if not order:
        raise SpecError(where, "no phase is left. Keep at least one.")
    return tuple(own[key] for key in order)
