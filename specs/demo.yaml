# MBT for real, on a CPU, in minutes. It shows the machinery, and is no evidence about MBT:
# the models are tiny, the student is its own teacher, and the questions are fictional and model-written.
name: demo
runtime: local
students: {135m: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {model: HuggingFaceTB/SmolLM2-135M-Instruct, temperature: 0, max_tokens: 48}
judge: ibm-granite/granite-4.0-350m  # the 135M model gives every answer the same verdict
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

# Models this small cannot follow the built-in prompts.
prompts:
  student: demo/student.jinja
  synthesize: demo/synthesize.jinja
  solve: demo/solve.jinja
  rewrite: demo/rewrite.jinja
  judge: demo/judge.jinja

decoding: {max_tokens: 64}
drafts: {max_tokens: 32}
sft: {batch_size: 4, learning_rate: 3e-4}
grpo: {steps: 2, batch_size: 2, group_size: 4, max_tokens: 64}
