"""What each model of an experiment will be sent, for a few rows."""

import heapq
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

from mbt_runner.experiment import Experiment
from mbt_runner.local_data import questions_of
from mbt_runner.prepare import prompts_of, untuned
from mbt_runner.sources import UNRESOLVED, Sources
from mbt_runner.spec.schema import Spec
from mbt_stages.errors import UserError
from mbt_stages.files import Row
from mbt_stages.model import Model
from mbt_stages.prompts import STAND_INS
from mbt_stages.settings import digest
from mbt_stages.stages.check import Prompts
from mbt_stages.stages.load import size_of
from mbt_stages.weights import download

if TYPE_CHECKING:
    from mbt_stages.chat import Chat

_LONGEST = 64


class Rows(NamedTuple):
    first: list[Row]
    longest: list[Row]
    """Of a local file, by characters."""


@dataclass
class Shown:
    """One text, and who is sent it."""

    question: Row
    text: str
    steps: list[str] = field(default_factory=list)
    counts: dict[str, None] = field(default_factory=dict)


class Preview:
    def __init__(self, spec: Spec, experiment: Experiment, sources: Sources, rows: int) -> None:
        self._spec, self._experiment, self._sources, self._count = spec, experiment, sources, rows
        self._chats: dict[str, Chat | None] = {}
        self._rows: dict[str, Rows] = {}
        self.problems: list[str] = []

    def _prompts(self) -> list[tuple[Prompts, Model]]:
        """The students' usual prompt on every dataset, and each other one on the first that it meets."""
        steps = self._experiment.wanted_steps()
        models = {step.key: untuned(step.model, self._experiment.steps) for step in steps if step.model}
        found = [(p, models[s.key]) for s in steps if s.key in models and (p := prompts_of(s, models[s.key]))]
        first: dict[str, str] = {}
        usual = next((p.conversation for p, _ in found if p.step.endswith("/answer")), None)
        return [
            (prompts, model)
            for prompts, model in found
            if first.setdefault(digest(prompts.conversation), prompts.questions) == prompts.questions
            or prompts.conversation == usual
        ]

    def _rows_of(self, key: str) -> Rows | None:
        name = self._experiment.steps[key].name.partition("data/")[2]
        if self._experiment.steps[key].settings["commit"] == UNRESOLVED or name not in self._spec.datasets:
            return None
        if key not in self._rows:
            questions = iter(questions_of(self._spec, name, self._sources))
            first, longest = list(islice(questions, self._count)), []
            if self._spec.datasets[name].path:
                longest = heapq.nlargest(_LONGEST, chain(first, questions), key=size_of)
            self._rows[key] = Rows(first, longest)
        return self._rows[key]

    def _chat(self, model: Model) -> "Chat | None":
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would say that torch is not installed
        from mbt_stages.chat import Chat

        weights = model.weights
        if model.endpoint or weights.commit == UNRESOLVED:
            return None
        if digest(model) not in self._chats:
            folder = self._sources.folders.get(digest(weights))
            try:
                folder = folder or download(weights.hub or "", weights.commit, but=["*.safetensors"])
                self._chats[digest(model)] = Chat(folder, model)
            except OSError as error:
                self._chats[digest(model)] = None
                self.problems.append(f"The tokenizer of {weights.name} could not be fetched: {error}")
        return self._chats[digest(model)]

    def _text(self, prompts: Prompts, chat: "Chat | None", question: Row) -> str:
        conversation = prompts.conversation
        messages = conversation.messages(question, **STAND_INS, ratio=conversation.ratio or 0.5)
        if chat:
            return chat.render(messages, **prompts.model_dump(include={"reasoning_effort"}, exclude_none=True))
        return "\n\n".join(f"[{message['role']}]\n{message['content']}" for message in messages)

    def _counts(self, prompts: Prompts, model: Model, texts: list[str], longest: list[Row]) -> Iterator[str]:
        name, chat = model.weights.name, self._chat(model)
        if not (ruler := chat or next(filter(None, self._chats.values()), None)):
            yield from (f"{name}: {len(text):,} characters. No tokenizer is at hand." for text in texts)
            return
        served = [own.context for own in (self._spec.teacher, self._spec.judge) if own and own.model == name]
        context = chat.context if chat else next(filter(None, served), None)
        counts = list(map(len, ruler.encode_all([*texts, *(self._text(prompts, chat, row) for row in longest)])))
        is_partial = prompts.conversation.has_blanks
        rest = f" of {context:,} tokens" if context else " tokens"
        rest += ", by another model's tokenizer" * (not chat) + ", plus what the brackets stand for" * is_partial
        rest += f". The longest prompt has {max(counts):,}" * bool(longest)
        if context and max(counts) + prompts.room > min(context, prompts.max_length or context):
            rest += f". That is too long for {prompts.step}"
        yield from (f"{name}: {count:,}{rest}." for count in counts[: len(texts)])

    def shown(self) -> Iterator[Shown]:
        found: dict[tuple[str, str], Shown] = {}
        distinct: dict[str, list[Shown]] = {}
        wanted = self._prompts()
        for _, model in wanted:
            self._chat(model)
        for prompts, model in wanted:
            if digest(prompts) not in distinct:
                rows, own = self._rows_of(prompts.questions) or Rows([], []), distinct.setdefault(digest(prompts), [])
                texts = [self._text(prompts, self._chat(model), question) for question in rows.first]
                counts = self._counts(prompts, model, texts, rows.longest) if texts else ()
                for question, text, count in zip(rows.first, texts, counts, strict=True):
                    own.append(found.setdefault((prompts.questions, text), Shown(question, text)))
                    own[-1].counts[count] = None
            for shown in distinct[digest(prompts)]:
                shown.steps.append(prompts.step)
        if not found:
            raise UserError("No dataset of this spec could be reached, so there is no row to show.")
        return iter(found.values())
