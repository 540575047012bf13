extends: paper.yaml
title: "Table A7: Distillation at other learning rates and batch sizes"
scales: [4b]
evaluate: [musique, 2wiki, hotpotqa]
methods:
  - base
  - {method: distill, sweep: {sft.learning_rate: [1e-5, 3e-5, 1e-4, 3e-4], sft.batch_size: [128]}}
  - {method: distill, sweep: {sft.learning_rate: [1e-4], sft.batch_size: [64, 256]}}
metrics: [em, f1, degen, len]
