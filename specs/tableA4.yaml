extends: paper.yaml
title: "Table A4: Stability and length on three benchmarks"
scales: [0.6b, 1.7b, 4b]
methods: [base, prompt, grpo, rs, distill+grpo, tokenskip, limopro, mbt-s, mbt-r]
metrics: [degen, len, len_correct, len_incorrect, len_valid]
