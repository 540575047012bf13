# The paper does not define this table's accuracy. The LLM score, by which outputs are split, stands in its place.
extends: paper.yaml
title: "Table A1: Answer inclusion on MuSiQue"
evaluate: [musique]
methods: [base]
metrics: [llm, substring_correct, substring_incorrect, included_correct, included_incorrect]
