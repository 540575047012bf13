extends: table1.yaml
title: "Table 2: Efficiency and stability on MuSiQue"
evaluate: [musique]
metrics: [degen, len, aes_llm]
across: scales
