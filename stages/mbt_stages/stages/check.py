"""What is tried before any Job takes a GPU: prompts against contexts, the split of the data, endpoints, users' code."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from mbt_stages.attempt import Attempt, Stage
from mbt_stages.data.overlap import HeldOut
from mbt_stages.engines.interface import Effort, Sampling
from mbt_stages.engines.throttle import UnavailableError
from mbt_stages.errors import UserError
from mbt_stages.function import Code
from mbt_stages.model import Endpoint, Key, Model
from mbt_stages.progress import Progress
from mbt_stages.prompts import STAND_INS, Conversation
from mbt_stages.settings import UNKEYED, Settings, digest
from mbt_stages.user_code import load
from mbt_stages.weights import locate
from mbt_stages.work import Summary

if TYPE_CHECKING:
    from mbt_stages.chat import Chat

_PROBE_SECONDS = 15


class Prompts(Settings):
    """What one step will send."""

    step: Annotated[str, UNKEYED]
    model: Model
    """For a tuned model, the one it starts from."""
    questions: Key
    conversation: Conversation
    reasoning_effort: Effort | None = None
    room: int = 1
    """Tokens that must fit after the prompt."""
    max_length: int | None = None
    allowed: float = 1.0
    """The share that may be too long. All of them never may."""
    cure: Annotated[str, UNKEYED]


class Apart(Settings):
    name: Annotated[str, UNKEYED]
    training: Key
    evaluation: dict[str, Key]


class Probe(Settings):
    sampling: Sampling
    constrained: bool


class Check(Settings):
    prompts: list[Prompts] = Field(default_factory=list)
    apart: Apart | None = None
    probes: list[Probe] | None = None
    """Of the step's endpoint."""
    code: Code | None = None


def _chat(model: Model, attempt: Attempt) -> "Chat":
    """A local run downloads its models here."""
    from mbt_stages.chat import Chat

    attempt.store.set_progress(attempt.job, Progress(key=attempt.step.key, note=f"fetching {model.weights.name}"))
    return Chat(locate(model.weights, attempt.store), model)


def _texts(prompts: Prompts, chat: "Chat", attempt: Attempt) -> Iterator[str]:
    """What earlier steps will add is left empty, so these are the shortest that each can be."""
    conversation = prompts.conversation
    blanks = {**dict.fromkeys(STAND_INS, ""), "ratio": conversation.ratio or 1}
    options = prompts.model_dump(include={"reasoning_effort"}, exclude_none=True)
    for question in attempt.store.rows(prompts.questions):
        try:
            yield chat.render(conversation.messages(question, **blanks), **options)
        except UserError:
            if not conversation.has_blanks:
                raise


def _fault(prompts: Prompts, chat: "Chat", attempt: Attempt) -> str:
    manifest = attempt.store.manifest(prompts.questions)
    assert manifest
    total, limit = manifest.summary.rows, min(chat.context, prompts.max_length or chat.context)
    most = limit - prompts.room
    # A token has at least one byte, but for one that a tokenizer may put first. So few prompts need tokenising.
    doubtful = (text for text in _texts(prompts, chat, attempt) if len(text.encode()) >= most)
    too_long = [length for length in map(len, chat.encode_all(doubtful)) if length > most]
    if not too_long or (len(too_long) < total and len(too_long) <= prompts.allowed * total):
        return ""
    return (
        f"{prompts.step}: {len(too_long)} of {total} prompts are too long for {prompts.model.weights.name}. "
        f"The longest has {max(too_long)} tokens, and {max(most, 0)} fit in {limit}. {prompts.cure}"
    )


def _probe(endpoint: Endpoint, probes: list[Probe]) -> None:
    from mbt_stages.engines.endpoint import EndpointEngine

    with closing(EndpointEngine(endpoint, _PROBE_SECONDS)) as engine:
        try:
            for probe in probes:
                engine.probe(probe.sampling, probe.constrained)
        except UnavailableError as error:
            if not error.is_busy:
                raise UserError(f"{error} Check its `endpoint`, and that Jobs can reach it.") from error


def run(settings: Check, attempt: Attempt) -> Summary:
    store = attempt.store
    if apart := settings.apart:
        held_out = HeldOut({name: store.rows(key) for name, key in apart.evaluation.items()})
        held_out.refuse_any_in(store.rows(apart.training), apart.name)
    if settings.probes and attempt.step.endpoint:
        _probe(attempt.step.endpoint, settings.probes)
    if settings.code:
        load(settings.code, store.blob(settings.code.blob))
    chats: dict[str, Chat] = {}
    for model in (prompts.model for prompts in settings.prompts):
        if digest(model) not in chats:
            chats[digest(model)] = _chat(model, attempt)
    faults = []
    for done, prompts in enumerate(settings.prompts):
        attempt.progress(done, len(settings.prompts))
        if fault := _fault(prompts, chats[digest(prompts.model)], attempt):
            faults.append(fault)
    if faults:
        raise UserError(faults[0] + (f" Other steps like this: {len(faults) - 1}." if faults[1:] else ""))
    return Summary(rows=len(settings.prompts))


STAGE = Stage("check", 1, "preparation", Check, run)
