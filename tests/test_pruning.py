"""TokenSkip and LIMOPro against their definitions, with real models on real traces."""

import json
import math
from collections import Counter
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from conftest import downloaded
from mbt_stages.answers import split_reasoning
from mbt_stages.pruning.limopro import LimoPro, least_important, without
from mbt_stages.pruning.tokenskip import TokenSkip, draw_ratio
from mbt_stages.stages import prune
from mbt_stages.traces import sentences
from models import LLMLINGUA, STUDENT, save_random_model
from support import read_jsonl, write_jsonl

FINAL = "So, with all that said, it is <answer>yes</answer>"
KINDS = ["progressive", "verification", "continues", "verification", "error_correction", "multi_method"]


@pytest.fixture(scope="module")
def traces(shared):
    rows = read_jsonl(shared / "data/traces/qwen3-0.6b_gsm8k.jsonl")
    return [split_reasoning(row["model_output"])[0] for row in rows[:16]]


@pytest.fixture
def imported(scripted, tmp_path):
    """A bench for a method whose traces are these. The teacher labels sentences by turns."""

    def label(request, _):
        return {"final": json.dumps(dict(zip(request.json_schema["properties"], cycle(KINDS), strict=False)))}

    def make(method, traces, *changes):
        rows = [{"id": f"train{i}", "response": f"<think>{trace}</think>{FINAL}"} for i, trace in enumerate(traces)]
        path = write_jsonl(tmp_path / "traces.jsonl", rows)
        return scripted(label, f"methods=[{{method: {method}, traces: {path}}}]", *changes)

    return make


def test_tokenskip_keeps_the_drawn_fraction_and_the_whole_answer(imported, traces):
    tokenizer = AutoTokenizer.from_pretrained(downloaded(LLMLINGUA))
    bench, _ = imported("tokenskip", traces, f"tokenskip.model={LLMLINGUA}", "data_seed=1")
    rows = bench.run(bench.step("/prune").key).rows("/prune")
    assert len({row["ratio"] for row in rows}) >= 5
    for row, trace in zip(rows, traces, strict=True):
        assert row["final"] == FINAL
        kept = len(tokenizer.tokenize(row["reasoning"])) / len(tokenizer.tokenize(trace))
        assert kept == pytest.approx(row["ratio"], abs=0.025)
        assert (row["reasoning"] == trace) == (row["ratio"] == 1)
        rest = iter(trace)
        assert all(character in rest for character in row["reasoning"].replace(" ", ""))


def test_tokenskip_keeps_the_words_that_the_llmlingua_package_does(imported, traces, monkeypatch):
    import llmlingua

    folder = downloaded(LLMLINGUA)
    counter = SimpleNamespace(encode=AutoTokenizer.from_pretrained(folder).tokenize)
    monkeypatch.setattr("tiktoken.encoding_for_model", lambda _: counter)  # or it would download a vocabulary
    theirs = llmlingua.PromptCompressor(str(folder), "cpu", {"trust_remote_code": False}, use_llmlingua2=True)
    known = [trace for trace in traces if trace.isascii()]  # the package drops characters that it has no token for
    chosen = [max(known, key=len), min(known, key=len)]
    bench, _ = imported("tokenskip", chosen, f"tokenskip={{model: {LLMLINGUA}, ratios: [0.5]}}")
    for row, trace in zip(bench.run(bench.step("/prune").key).rows("/prune"), chosen, strict=True):
        assert "".join(row["reasoning"].split()) == "".join(
            theirs.compress_prompt(trace, rate=0.5)["compressed_prompt"].split()
        )


def test_ratios_are_drawn_evenly_and_by_question():
    ratios = [0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
    drawn = [draw_ratio(ratios, 0, str(i)) for i in range(6000)]
    assert all(abs(count - 1000) < 100 for count in Counter(drawn).values())
    assert (
        drawn[:50]
        == [draw_ratio(ratios, 0, str(i)) for i in range(50)]
        != [draw_ratio(ratios, 1, str(i)) for i in range(50)]
    )


def test_tokenskips_user_turn_names_the_ratio_unless_it_is_one(imported):
    changes = [f"tokenskip={{model: {downloaded(LLMLINGUA)}, ratios: [0.5, 1.0]}}", "sft.epochs=1"]
    bench, _ = imported("tokenskip", ["yes no maybe"] * 16, *changes)
    settings, attempt = bench.attempt("/sft")
    asked = {
        trace["ratio"]: settings.conversation.messages(question, ratio=trace["ratio"])[0]["content"].partition("maybe")[
            2
        ]
        for question, trace in attempt.with_questions("traces")
    }
    assert asked == {1: "", 0.5: "\n\nKeep about 0.5 of the words that your reasoning would otherwise have."}
    for ratio, ending in ((1, "maybe"), (0.7, "otherwise have.")):
        bench, script = imported("tokenskip", ["yes no maybe"] * 16, *changes, f"tokenskip.ratio={ratio}")
        script.reply = lambda *_: {"final": "yes"}
        assert bench.run().rows("/answer")
        assert script.asked[0].messages[0]["content"].endswith(ending)


def test_a_model_that_is_not_llmlingua_is_refused(imported, toy_model):
    bench, _ = imported("tokenskip", ["yes"], f"tokenskip.model={toy_model}")
    assert "does not classify tokens" in bench.run().failures()[0]


def test_limopro_keeps_every_progressive_step_and_scores_as_one_pass_for_each_step_would(imported, traces, small_model):
    short = ["".join(sentences(trace)[:12]).strip() for trace in (traces[0], traces[2])]
    bench, _ = imported("limopro", short, f"limopro.model={STUDENT}")
    rows = bench.run(bench.step("/prune").key).rows("/prune")
    model = AutoModelForCausalLM.from_pretrained(small_model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(small_model)

    @torch.inference_mode()
    def perplexity(question, trace):
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        context = prompt.input_ids + tokenizer.encode(f"<think>\n{trace}\n</think>\n\n<answer>")
        answer = tokenizer.encode("yes")
        return model(torch.tensor([context + answer]), labels=torch.tensor([[-100] * len(context) + answer])).loss.exp()

    for row, trace, question in zip(rows, short, bench.rows("data/train"), strict=False):
        s = sentences(trace)
        steps = [s[0], s[1] + s[2], s[3], s[4], s[5], s[6], s[7] + s[8], s[9], s[10], s[11]]
        assert row["kinds"] == [kind for kind in KINDS * 2 if kind != "continues"]
        whole = perplexity(question["question"], trace)
        for index, kind in enumerate(row["kinds"]):
            if kind == "progressive":
                assert row["kept"][index]
            else:
                naive = math.log(perplexity(question["question"], without(steps, {index})) / whole)
                assert row["importance"][index] == pytest.approx(naive, abs=1e-3)
        assert Counter(kind for kind, kept in zip(row["kinds"], row["kept"], strict=True) if not kept) == {
            "verification": 2,
            "error_correction": 1,
            "multi_method": 1,
        }
        assert (
            row["reasoning"].split() == "".join(t for t, kept in zip(steps, row["kept"], strict=True) if kept).split()
        )
        assert row["final"] == FINAL


@pytest.mark.parametrize("window", [None, 4])
def test_scores_are_the_same_in_short_passes_and_where_the_cache_cannot_rewind(
    imported, toy_model, tmp_path, monkeypatch, window
):
    folder = save_random_model(
        tmp_path / "m", AutoTokenizer.from_pretrained(toy_model), "mistral", sliding_window=window
    )
    bench, _ = imported("limopro", ["yes"], f"limopro.model={folder}")
    settings, attempt = bench.attempt("/prune")
    scorer, sequences = LimoPro(settings.by, attempt), [[4, 5, 6] * 5, [4, 5, 6] * 4, [4, 6, 5] * 3]
    plain = [scorer.log_perplexities([sequence], 2)[0] for sequence in sequences]
    monkeypatch.setattr("mbt_stages.pruning.limopro._PASS_TOKENS", 3)
    assert scorer.log_perplexities(sequences, 2) == pytest.approx(plain, abs=1e-5)


@given(st.lists(st.tuples(st.sampled_from(KINDS[:2] + KINDS[4:]), st.floats(-1, 1))), st.sampled_from([0.2, 0.5, 1]))
def test_the_least_important_share_of_each_functional_kind_goes(steps, drop):
    kinds = [kind for kind, _ in steps]
    dropped = least_important(kinds, {index: value for index, (_, value) in enumerate(steps)}, drop)
    for kind in set(kinds):
        gone, kept = ([v for i, (k, v) in enumerate(steps) if k == kind and (i in dropped) == side] for side in (1, 0))
        assert len(gone) == (0 if kind == "progressive" else int(kinds.count(kind) * drop))
        assert max(gone, default=-1) <= min(kept, default=1)


def test_a_paragraph_that_loses_its_last_step_still_ends():
    assert without(["A. ", "B.\n\n", "C. ", "D."], {1, 3}) == "A.\n\nC."


def test_a_killed_pruning_resumes(imported, monkeypatch):
    bench, _ = imported("tokenskip", ["We think that it is so."] * 6, f"tokenskip.model={downloaded(LLMLINGUA)}")
    real, seen = TokenSkip.prune, []

    def dies_once(self, window):
        seen.append(len(window))
        for index, row in enumerate(real(self, window)):
            if (len(seen), index) == (1, 4):
                raise KeyboardInterrupt
            yield row

    monkeypatch.setattr(TokenSkip, "prune", dies_once)
    with pytest.raises(KeyboardInterrupt):
        prune.run(*bench.attempt("/prune"))
    assert [row["id"] for row in bench.run(bench.step("/prune").key).rows("/prune")] == [f"train{i}" for i in range(6)]
    assert seen == [6, 2]
