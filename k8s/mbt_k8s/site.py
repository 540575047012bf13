"""Where Jobs run: the `site` section of the chart's values, with the same defaults."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError
from pydantic.alias_generators import to_camel
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from mbt_k8s.errors import ClusterError


class _Values(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, alias_generator=to_camel, coerce_numbers_to_str=True)


class Gpu(_Values):
    resource: str = "nvidia.com/gpu"
    memory_gib: PositiveFloat = 80
    per_node: PositiveInt = 8
    budget: PositiveInt = 8
    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: list[dict[str, Any]] = Field(
        default_factory=lambda: [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    )


class Site(_Values):
    image: str = "mbt-runner/gpu:0.1.0"
    image_pull_secrets: list[str] = Field(default_factory=list)
    user: PositiveInt = 10001
    hub_token_secret: str = ""
    env: dict[str, str] = Field(default_factory=dict)
    gpu: Gpu = Gpu()

    # The chart works these out. They are no values of its own.
    release: str = "mbt"
    claim: str = "mbt-store"
    store_path: str = "/store"
    mlflow_url: str = "http://mbt-mlflow:5000"

    @classmethod
    def from_values(cls, text: str, source: str) -> "Site":
        """Reads a Helm values file."""
        try:
            values = YAML(typ="safe", pure=True).load(text) or {}
            claim = values.get("store", {}).get("existingClaim")
            return cls.model_validate({**values.get("site", {}), **({"claim": claim} if claim else {})})
        except ValidationError as invalid:
            faults = [f"{source}: site.{'.'.join(map(str, e['loc']))}: {e['msg']}." for e in invalid.errors()]
            raise ClusterError("\n".join([*faults, "The chart's values.yaml lists the settings."])) from invalid
        except (YAMLError, AttributeError, TypeError) as error:
            raise ClusterError(f"{source} is not a Helm values file. Model it on the chart's values.yaml.") from error
