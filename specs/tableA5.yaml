extends: tableA4.yaml
title: "Table A5: AES on three benchmarks"
metrics: [aes_em, aes_f1, aes_llm]
