# Your own questions, here as CSV. It runs on a CPU, with the demo's models: extend ../paper.yaml for the paper's.
extends: ../demo.yaml
datasets:
  mine-train: {path: train.csv}
  mine: {path: test.csv, columns: {passages: notes}}  # `notes` is no usual name for passages
train: mine-train
evaluate: [mine]
methods: [base, mbt-s-sft]
sft: {epochs: 2}
