extends: table1.yaml
title: "Table A8: Metacognitive quality and phases on MuSiQue"
evaluate: [musique]
metrics: [l_obs, mqi, phase4, phase5]
across: scales
