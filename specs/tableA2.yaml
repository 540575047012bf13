extends: tableA1.yaml
title: "Table A2: Answer inclusion on HotpotQA"
evaluate: [hotpotqa]
