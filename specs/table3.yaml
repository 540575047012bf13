extends: paper.yaml
title: "Table 3: The same traces with and without the five phases"
scales: [4b]
evaluate: [musique]
methods:
  - {method: base, hidden: true}
  - {method: rs, group: Student's traces}
  - {method: mbt-r-sft, group: Student's traces}
  - {method: distill, group: Teacher's traces}
  - {method: distill+grpo, group: Teacher's traces}
  - {method: mbt-s-sft, group: Teacher's traces}
  - {method: mbt-s, group: Teacher's traces}
metrics: [em, f1, llm, degen, len, aes_llm]
