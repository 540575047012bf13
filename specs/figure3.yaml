extends: table1.yaml
title: "Figure 3: RRP and MQI on MuSiQue"
scales: [4b]
evaluate: [musique]
metrics: [arrival_la, redundancy_la, mqi]
