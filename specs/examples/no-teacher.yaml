# Each student writes its own traces, and then rewrites its own drafts, round after round.
# It runs on a CPU, with the demo's models: extend ../paper.yaml for the paper's.
extends: ../demo.yaml
teacher: {model: student, temperature: 0, max_tokens: 96}  # or just `teacher: student`
methods:
  - base
  - {label: round 1, method: mbt-s-sft}
  - {label: round 2, method: mbt-r-sft, start: round 1, sft: &gentler {learning_rate: 5e-5}}
  - {label: round 3, start: round 2, source: student, filter: exact_match, sft: *gentler}
metrics: [em, f1, len]
drafts: {max_tokens: 96}
decoding: {max_tokens: 96}
