extends: paper.yaml
title: "Table A6: Plain distillation against MBT"
scales: [0.6b, 1.7b, 4b]
methods: [{method: base, hidden: true}, distill+grpo, mbt-s, mbt-r]
metrics: [em, f1, llm, degen, len, aes_llm]
across: metrics
