extends: table1.yaml
title: "Figure A4: MQI on MuSiQue"
evaluate: [musique]
metrics: [mqi, mqi_per_sample, phase1, phase2, phase3, phase4, phase5]
