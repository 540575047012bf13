extends: paper.yaml
title: "Figure 1: Wrong answers whose reasoning had the right one"
scales: [8b]
methods: [base]
metrics: [included_incorrect]
