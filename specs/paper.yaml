# What the paper's specs share. Its hyperparameters are the schema's defaults.
students: {0.6b: Qwen/Qwen3-0.6B, 1.7b: Qwen/Qwen3-1.7B, 4b: Qwen/Qwen3-4B, 8b: Qwen/Qwen3-8B}
teacher: {model: openai/gpt-oss-120b, reasoning_effort: high, context: 32768}
judge: {model: google/gemma-4-31B-it, context: 32768}
datasets:
  hotpotqa-train: {hub: hotpotqa/hotpot_qa, config: distractor, split: train}
  hotpotqa: {hub: hotpotqa/hotpot_qa, config: distractor, split: validation}
  musique: {hub: dgslibisey/MuSiQue, split: validation}
  2wiki: {hub: framolfese/2WikiMultihopQA, split: validation}
train: hotpotqa-train
evaluate: [hotpotqa, musique, 2wiki]
