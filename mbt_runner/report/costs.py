"""What finished steps have used: GPU time, and tokens."""

from collections.abc import Iterable
from dataclasses import dataclass

from mbt_runner.cost import HOUR
from mbt_stages.completing import OUTPUT_TOKENS, PROMPT_TOKENS
from mbt_stages.work import Manifest


@dataclass
class Use:
    gpu_hours: float = 0
    prompt_tokens: int = 0
    output_tokens: int = 0


def use_of(manifests: Iterable[Manifest]) -> Use:
    use = Use()
    for manifest in manifests:
        use.gpu_hours += manifest.held_gpu_seconds / HOUR
        use.prompt_tokens += int(manifest.summary.metrics.get(PROMPT_TOKENS, 0))
        use.output_tokens += int(manifest.summary.metrics.get(OUTPUT_TOKENS, 0))
    return use


def use_by_model(manifests: Iterable[Manifest]) -> dict[str, Use]:
    """Of the models at endpoints."""
    found: dict[str, list[Manifest]] = {}
    for manifest in manifests:
        if manifest.step.endpoint and manifest.step.kind == "inference":
            found.setdefault(manifest.step.endpoint.model, []).append(manifest)
    return {model: use_of(own) for model, own in sorted(found.items())}
