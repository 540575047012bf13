# The whole paper on a CPU. One model stands for every scale, so its work is done once. The test gives the datasets.
extends: ../../specs/all.yaml
runtime: local
students:
  0.6b: &student HuggingFaceTB/SmolLM2-135M-Instruct
  1.7b: *student
  4b: *student
  8b: *student
teacher: {model: ibm-granite/granite-4.0-350m, temperature: 0, max_tokens: 64}
judge: {model: ibm-granite/granite-4.0-350m, max_tokens: 64}
tokenskip: {model: microsoft/llmlingua-2-bert-base-multilingual-cased-meetingbank}
limopro: {model: *student}
prompts:
  student: student.jinja
  synthesize: teacher.jinja
  solve: teacher.jinja
  rewrite: ../../specs/demo/rewrite.jinja
  judge: ../../specs/demo/judge.jinja
decoding: {max_tokens: 40, temperature: 0}
drafts: {max_tokens: 40, temperature: 0}
sft: {batch_size: 4}
grpo: {steps: 1, batch_size: 2, group_size: 2, max_tokens: 24}
max_failed_share: 0.5
