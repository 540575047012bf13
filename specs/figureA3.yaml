extends: table1.yaml
title: "Figure A3: The RRP plane on MuSiQue"
evaluate: [musique]
metrics: [arrival_la, redundancy_la, rrp_la, arrival, redundancy, rrp]
