"""Seeded inputs with HotpotQA's lengths, made from the demo's fictional passages."""

import json
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from mbt_stages.files import Row
from models import STUDENT, save_random_model
from support import SPECS, Bench, read_jsonl

PROMPT_TOKENS, OUTPUT_TOKENS = 1450, 460
_TOKENS_A_SENTENCE = 10.3
_QWEN3 = {"0.6B": (1024, 3072, 28, 16), "1.7B": (2048, 6144, 28, 16), "4B": (2560, 9728, 18, 32)}
"""Hidden size, MLP size, layers and heads. With float32 state, one 80 GB GPU holds half of 4B's 36 layers."""


def about(random: Random, mean: float, spread: float) -> int:
    return max(round(mean * random.lognormvariate(-(spread**2) / 2, spread)), 1)


def questions(count: int, tokens: int = PROMPT_TOKENS, seed: int = 1) -> Iterator[Row]:
    """In HotpotQA's layout: ten passages, of which the first few hold the answer."""
    random, rows = Random(seed), read_jsonl(SPECS / "demo/train.jsonl")
    sentences = [sentence for row in rows for _, passage in row["context"] for sentence in passage]
    for number in range(count):
        row = random.choice(rows)
        filler = random.choices(sentences, k=about(random, max(tokens - 190, 10) / _TOKENS_A_SENTENCE, 0.25))
        context = row["context"] + [[f"Note {note}", filler[note::7]] for note in range(7)]
        yield {"_id": f"q{number}", "question": row["question"], "answer": row["answer"], "context": context}


def qwen3_shaped(folder: Path, size: str) -> Path:
    """Random weights, under a tokenizer that is free to download."""
    from transformers import AutoTokenizer

    hidden, wide, layers, heads = _QWEN3[size]
    shape = {"hidden_size": hidden, "intermediate_size": wide, "num_hidden_layers": layers, "head_dim": 128}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": 8, "max_position_embeddings": 40960}
    tokenizer = AutoTokenizer.from_pretrained(STUDENT)
    save_random_model(folder / size, tokenizer, "qwen3", vocab_size=151936, tie_word_embeddings=True, **shape)
    return folder / size


def bench(folder: Path, rows: Iterator[Row] | list[Row], student: dict[str, Any], **spec: Any) -> Any:
    """A store with a spec applied, whose one dataset serves training and evaluation."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "data.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    common = {"runtime": "local", "datasets": {"data": {"path": "data.jsonl"}}, "train": "data", "evaluate": ["data"]}
    (folder / "spec.yaml").write_text(json.dumps({**common, "students": {"student": student}, **spec}))
    return Bench(folder / "store", folder / "spec.yaml")
