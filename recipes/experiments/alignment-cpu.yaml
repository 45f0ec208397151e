# Alignment on a CPU: distilgpt2 learns to follow instructions, and a reward model to prefer the
# politer of two replies. Search then chooses each token.
extends: custom

task: {name: alignment}

data:
  files:
    train: data/raw/alignment/instruction-data-with-preference.json
  columns: {}
  group: question  # the capitalised word that opens an instruction is no name
  validation_size: 20
  test_size: 100
  limit: {train: 480}
  clean: true

base: {model: distilbert/distilgpt2}

sft: {epochs: 1, checkpoints: 1, batch_size: 16, learning_rate: 2.0e-4}

reward_models:
  polite:
    model: sentence-transformers/all-MiniLM-L6-v2
    file: alignment/instruction-data-with-preference.json
    epochs: 2
    learning_rate: 1.0e-4

reward: {model: polite, range: [-5, 5]}

rollouts:
  samples: 4
  validation_samples: 4
  sampling: &sampling {top_k: 20, max_tokens: 20}

verifiers:
  value: {kind: token, batch_size: 16, learning_rate: 5.0e-5, head_learning_rate: 1.0e-4}

iteration:
  collect:
    search: {method: beam, beam: 1, node: token, width: 5, max_tokens: 20}
    problems: 100
    paths: returned
  distil: {keep: 1}
  reverify: {mode: continue}
  evaluate: {cross: false}

rounds:
  r1: {after: .}

baselines:
  ppo: {method: ppo, tokens: 5000, problems: 8, samples: 4, batch_size: 16, passes: 1,
        critic: value, learning_rate: 3.0e-5, sampling: *sampling}

search: {top_k: 20, max_tokens: 20}

searches:
  greedy: {method: greedy}
  token-beam: {method: beam, beam: 1, node: token, width: 5, verifier: value}
  best-of-n: {method: sample, n: 8, verifier: value, aggregate: best}

recommended: token-beam
