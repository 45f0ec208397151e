# A slice of GSM8K with SmolLM2-135M as it is, on a CPU. It trains only the verifier.
extends: custom

task: {name: gsm8k}

data:
  files:
    train: data/raw/gsm8k/train.jsonl
    test: data/raw/gsm8k/test.jsonl
  columns: {}
  group: question  # as for the published figures; no test problem used has a variant in training
  validation_size: 500
  limit: {train: 32, validation: 4, test: 8}

sft: {epochs: 0}

rollouts:
  samples: 6
  validation_samples: 4
  sampling: {temperature: 0.7, max_tokens: 160}

verifiers:
  value: {per_problem: 3, batch_size: 4, learning_rate: 2.0e-5, head_learning_rate: 1.0e-4}

search: {temperature: 0.7, max_tokens: 160}

searches:
  greedy: {method: greedy}
  beam: {method: beam, beam: 2, width: 3, verifier: value}
