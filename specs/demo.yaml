# Every stage for real, on a CPU, in minutes. It shows the machinery, and is no evidence about MBT:
# one tiny model is student, teacher and judge, and the questions are fictional and model-written.
name: demo
runtime: local
students: {135m: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {model: HuggingFaceTB/SmolLM2-135M-Instruct, temperature: 0, max_tokens: 48}
judge: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  fiction-train: {path: demo/train.jsonl}
  fiction: {path: demo/test.jsonl}
train: fiction-train
evaluate: [fiction]
methods:
  - base
  - {method: mbt, formulation: s}
  - {method: mbt, formulation: r}
metrics: [em, f1, llm, degen, len]

# A model this small cannot follow the built-in prompts.
prompts:
  student: demo/student.jinja
  synthesize: demo/synthesize.jinja
  solve: demo/solve.jinja
  rewrite: demo/rewrite.jinja
  judge: demo/judge.jinja

decoding: {max_tokens: 64}
drafts: {max_tokens: 32}
sft: {batch_size: 4, micro_batch_size: 4, epochs: 2, learning_rate: 3e-4}
grpo: {steps: 2, batch_size: 2, group_size: 4, max_tokens: 64, micro_batch_size: 8}
