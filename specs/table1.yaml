extends: paper.yaml
name: table1
title: "Table 1: Accuracy on three benchmarks"
scales: [0.6b, 1.7b, 4b]
methods:
  - base
  - prompt
  - grpo
  - rs
  - tokenskip
  - limopro
  - {method: mbt, formulation: s}
  - {method: mbt, formulation: r}
metrics: [em, f1, llm]
