"""Where Jobs run: the `site` section of the chart's values, with the same defaults. values.yaml explains each."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, model_validator
from pydantic.alias_generators import to_camel
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from mbt_k8s.errors import ClusterError


class _Values(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, alias_generator=to_camel, validate_by_name=True, coerce_numbers_to_str=True
    )


class Nodes(_Values):
    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: list[dict[str, Any]] = Field(default_factory=list)


class Pool(Nodes):
    name: str = "default"
    resource: str = "nvidia.com/gpu"
    memory_gib: PositiveFloat = 80
    per_node: PositiveInt = 8
    budget: PositiveInt = 8
    runtime_class: str = ""


class Hub(_Values):
    token_secret: str = ""
    endpoint: str = ""
    cache_claim: str = ""
    offline: bool = False


class ApiKey(_Values):
    env: str
    secret: str
    endpoint: str


class ExternalMlflow(_Values):
    url: str = ""
    credentials_secret: str = ""
    upload_artifacts: bool = False


class Site(_Values):
    image: str = "mbt-runner/gpu:0.1.0"
    image_pull_secrets: list[str] = Field(default_factory=list)
    user: PositiveInt = 10001
    env: dict[str, str] = Field(default_factory=dict)
    pools: Annotated[list[Pool], Field(min_length=1)] = [Pool()]
    cpu: Nodes = Nodes()
    priority_class: str = ""
    queue: str = ""
    memory_scale: PositiveFloat = 1
    stall_minutes: PositiveFloat = 60
    hub: Hub = Hub()
    api_keys: list[ApiKey] = Field(default_factory=list)
    allow_remote_code: bool = False
    allow_user_code: bool = True

    # The chart works these out from its other values.
    release: str = "mbt"
    claim: str = "mbt-store"
    store_path: str = "/store"
    cache_path: str = "/hub"
    external_mlflow: ExternalMlflow = ExternalMlflow()
    postgres_secret: str = ""

    @model_validator(mode="after")
    def _pools_have_their_own_names(self) -> Self:
        if len({pool.name for pool in self.pools}) < len(self.pools):
            raise ValueError("each of the pools needs a name of its own")
        return self

    def secret_for(self, variable: str, url: str) -> str:
        """A key goes only to the endpoint that it is offered for."""
        offers = {(key.env, key.endpoint.rstrip("/")): key.secret for key in self.api_keys}
        return offers.get((variable, url), "")

    @classmethod
    def from_values(cls, text: str, source: str) -> "Site":
        """Reads a Helm values file."""
        try:
            values = YAML(typ="safe", pure=True).load(text) or {}
            mlflow = values.get("mlflow", {})
            derived = {
                "claim": values.get("store", {}).get("existingClaim"),
                "externalMlflow": mlflow.get("external"),
                "postgresSecret": mlflow.get("postgresSecret"),
            }
            return cls.model_validate({**values.get("site", {}), **{k: v for k, v in derived.items() if v}})
        except ValidationError as invalid:
            faults = [f"{source}: {'.'.join(map(str, ('site', *e['loc'])))}: {e['msg']}." for e in invalid.errors()]
            raise ClusterError("\n".join([*faults, "The chart's values.yaml lists the settings."])) from invalid
        except (YAMLError, AttributeError, TypeError) as error:
            raise ClusterError(f"{source} is not a Helm values file. Model it on the chart's values.yaml.") from error
