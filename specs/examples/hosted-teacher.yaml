# A teacher and a judge that someone else serves, so the GPUs only train and sample the student.
# Fill in your endpoint. On a cluster, the site must offer its key: see `site.apiKeys`.
extends: ../paper.yaml
teacher: &hosted
  model: openai/gpt-oss-120b
  endpoint: https://llm.example.org/v1
  api_key_env: TEACHER_API_KEY
  concurrency: 32
  max_tokens: 8192
judge: *hosted
datasets: {hotpotqa-train: {limit: 5000}}  # every row is paid for
scales: [0.6b]
methods: [base, mbt-s, mbt-r]
metrics: [em, f1, llm, len]
