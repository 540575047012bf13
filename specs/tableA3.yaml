extends: tableA1.yaml
title: "Table A3: Answer inclusion on 2WikiMultiHopQA"
evaluate: [2wiki]
