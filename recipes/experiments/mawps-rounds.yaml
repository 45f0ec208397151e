# Two rounds on word problems that have no worked solutions, beside rejection sampling and a control.
# Runs that differ on a fifth of the 300 test problems can be told apart from about 5 points.
extends: mawps

data.limit: {svamp: 60}  # so that rounds search all the training problems

rollouts:
  problems: 200
  samples: 6
  validation_samples: 4
  layers: auto
  sampling: &sampling {temperature: 0.7, max_tokens: 128, dtype: int8, batch: 48, cache_mb: 3000}

pools:
  test: {samples: 4}

iteration:
  collect:
    problems: 436  # about half of them, and none that an earlier round has solved
    enough: 1
    search: {<<: *sampling, method: widening, width: 1, n: 100, budget: 500, step_tokens: 64, batch: 128}
  distil: {keep: 4, favour_hard: true, epochs: 0.75, lora: {top_layers: 20},
           learning_rate: 5.0e-4, schedule: linear, warmup: 0.08}
  reverify: {mode: keep}
  evaluate: {}

rounds:
  r1: {after: .}
  r2: {after: rounds/r1, mode: restart}  # the first probe fits this policy poorly

baselines:  # both train as long as the second round does
  control: &control
    method: unfiltered
    tokens: 84000
    steps: 43
    sampling: {<<: *sampling, batch: 64}
  # The rounds sample 209,000 tokens. The rest pays for the samples that this budget cuts short.
  rejection: {<<: *control, method: rejection, tokens: 235000}

search: {<<: *sampling, keep_draws: .progress/draws}

searches:
  greedy: {method: greedy, batch: 100}
  weighted: {method: sample, n: 4, verifier: probe}

recommended: weighted
