extends: paper.yaml
title: "Figure A2: AES by how the five phases are injected, on MuSiQue"
scales: [0.6b, 1.7b, 4b]
evaluate: [musique]
methods: [{method: base, hidden: true}, prompt, direct-r, distill-r, mbt-s-sft, mbt-r-sft]
metrics: [aes_llm]
across: scales
