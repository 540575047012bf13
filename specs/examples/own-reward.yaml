# A reward, a filter and a metric of your own. Editing reward.py reruns only that row's GRPO and what follows it.
# It runs on a CPU, with the demo's models: extend ../paper.yaml for the paper's.
extends: ../demo.yaml
methods:
  - base
  - mbt-s
  - {method: mbt-s, label: length penalty, grpo: {reward: reward.py:short_and_right}}
  - {method: mbt-s, label: filtered traces, filter: traces.py:names_the_answer}
metrics: [em, f1, len, {function: traces.py:doubts, better: lower}]
