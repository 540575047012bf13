"""Keyed steps: equal work gets one key, so it is one step."""

from collections import Counter
from collections.abc import Iterable, Mapping

from mbt_runner.capacity import Size
from mbt_runner.cost import gpu_hours
from mbt_stages.attempt import S, Stage
from mbt_stages.model import Model
from mbt_stages.settings import digest
from mbt_stages.work import Step


class Graph:
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.steps: dict[str, Step] = {}
        self._names: Counter[str] = Counter()

    def add(
        self,
        name: str,
        stage: Stage[S],
        settings: S,
        inputs: dict[str, str],
        model: Model | None = None,
        size: Size | None = None,
        *,
        gathers: bool = False,
        replicas: int | None = 1,
        rows: int = 0,
        key: str = "",
    ) -> str:
        """Returns the step's key. A step that is already there keeps its name. `rows` is for one that loads data."""
        key = key or f"{stage.name}-{digest(stage.name, stage.version, settings, inputs, model)}"
        if key not in self.steps:
            self._names[name] += 1
            step = self.steps[key] = Step(
                key=key,
                name=self._prefix + (name if self._names[name] == 1 else f"{name}-{self._names[name]}"),
                stage=stage.name,
                version=stage.version,
                kind=stage.kind,
                settings=settings.model_dump(mode="json"),
                inputs=inputs,
                model=model,
                **(size._asdict() if size else {}),
                gathers=gathers,
                replicas=replicas,
                rows=rows or min((self.steps[need].rows for need in inputs.values()), default=0),
            )
            step.gpu_hours = gpu_hours(step, step.rows)
        return key


def with_ancestors(steps: Mapping[str, Step], keys: Iterable[str]) -> list[str]:
    """The keys and all that they need, each after its inputs."""
    found: dict[str, None] = {}

    def visit(key: str) -> None:
        if key not in found:
            for need in steps[key].needs:
                visit(need)
            found[key] = None

    for key in keys:
        visit(key)
    return list(found)
