# Table 1 from the traces that the authors released, under metacognitive-behavioral-tuning/ on the Hugging Face hub.
# No teacher starts. LIMOPro is left out, since its steps need one.
extends: table1.yaml
title: "Table 1, from the authors' traces"
teacher: null
methods:
  - base
  - prompt
  - grpo
  - {method: rs, traces: released}
  - {method: tokenskip, traces: released}
  - {method: mbt, formulation: s, traces: released}
  - {method: mbt, formulation: r, traces: released}
