extends: paper.yaml
title: "Table A9: SFT and GRPO, apart and together"
scales: [0.6b, 1.7b, 4b]
evaluate: [musique, 2wiki, hotpotqa]
methods: [base, grpo, mbt-s-sft, mbt-r-sft, mbt-s, mbt-r]
metrics: [em, f1, llm, degen, len]
show_training: true
