# Table 1: accuracy on three benchmarks. It lacks the paper's TokenSkip and LIMOPro rows.
extends: paper.yaml
name: table1
scales: [0.6b, 1.7b, 4b]
methods:
  - base
  - prompt
  - grpo
  - rs
  - {method: mbt, formulation: s}
  - {method: mbt, formulation: r}
metrics: [em, f1, llm]
