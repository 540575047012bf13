# Which phase matters? Each row is trained on traces that lack one.
extends: ../paper.yaml
datasets: {hotpotqa-train: {limit: 10000}}  # the teacher writes these once for each row
scales: [0.6b]
methods:
  - base
  - {method: mbt-s-sft, label: all five}
  - {method: mbt-s-sft, label: no understanding, phases: {understanding: false}}
  - {method: mbt-s-sft, label: no planning, phases: {planning: false}}
  - {method: mbt-s-sft, label: no execution, phases: {execution: false}}
  - {method: mbt-s-sft, label: no correction, phases: {correction: false}}
  - {method: mbt-s-sft, label: no verification, phases: {verification: false}}
metrics: [em, f1, llm, len, rrp]
