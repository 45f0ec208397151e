# Two rounds on word problems that have no worked solutions, beside rejection sampling and a control.
# Runs that differ on a fifth of the 300 test problems can be told apart from about 5 points.
extends: mawps

data.limit: {svamp: 60}  # so that rounds search all the training problems

rollouts.problems: 400

pools:
  test: {samples: 8}

iteration:
  collect:
    problems: 436  # about half of them, and none that an earlier round has solved
    enough: 1
    search: {method: widening, width: 1, n: 100, budget: 500, temperature: 0.7, max_tokens: 128,
             step_tokens: 64, dtype: auto, batch: 128, cache_mb: 2400}
  distil: {keep: 4, favour_hard: true, epochs: 0.75, lora: {top_layers: 20}, weights: bfloat16,
           learning_rate: 5.0e-4, schedule: linear, warmup: 0.08}
  reverify: {mode: keep}
  evaluate: {}

rounds:
  r1: {after: .}
  r2: {after: rounds/r1}

baselines:  # both train as long as the second round does
  control: &control
    method: unfiltered
    tokens: 84000
    steps: 43
    sampling: {temperature: 0.7, max_tokens: 128, dtype: auto, batch: 64, cache_mb: 2400}
  # The rounds sample 204,000 tokens. The rest pays for the samples that this budget cuts short.
  rejection: {<<: *control, method: rejection, tokens: 230000}

search: {temperature: 0.7, max_tokens: 128, dtype: auto, batch: 48, cache_mb: 1600,
         keep_draws: .progress/draws}

searches:
  greedy: {method: greedy}
  weighted: {method: sample, n: 4, verifier: probe}

recommended: weighted
