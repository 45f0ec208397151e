# `mawps-rounds` with much more search, all weights trained, and a new probe in each round.
# It needs 6 GB on a GPU to train, and up to 8 GB of cache for each of its three processes.
extends: mawps-rounds

rollouts:
  samples: 8
  validation_samples: 32
  layers: auto
  sampling: &sampling {temperature: 0.7, max_tokens: 128, dtype: auto, batch: 32, cache_mb: 8000}

pools:
  test: {samples: 32}

iteration:
  collect:
    enough: 8
    search: {<<: *sampling, method: widening, width: 4, n: 100, budget: 2500, step_tokens: 64,
             batch: 128}
  distil: {keep: 12, favour_hard: true, steps: 300, batch_size: 32, learning_rate: 5.0e-5,
           schedule: linear, warmup: 0.08}
  reverify: {per_problem: 8}
  evaluate: {}

baselines:  # both train as long as a round does
  control: &control {method: unfiltered, tokens: 600000, sampling: *sampling}
  # For equal tokens, set this to the sum of `sampled` in reports/rounds/*/collect.json.
  rejection: {<<: *control, method: rejection, tokens: 1500000}

search: *sampling

searches:
  greedy: {method: greedy, batch: 300}
  weighted: {method: sample, n: 32, verifier: probe}

compute: {processes: 3}
