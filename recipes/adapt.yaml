# Your own model and problems: train on the file and on what search finds, and then search.
# Sizes that are left out follow from `hours`, and are written into params.yaml as the run goes.
extends: probe

hours: 1

trials:
  first: {problems: 48, greedy: true}

adapting:
  training: {lora: {rank: 16, top_layers: 20}, schedule: linear, warmup: 0.05}
  search: {method: sample, n: 8, wave: 2, batch: 48}

rungs:  # each is kept only if validation supports it
  imitate: {after: models/base, learn: file, share: 3}
  round1: {after: rungs/imitate, learn: more, share: 2}
  answers: {after: rungs/round1, learn: answers, share: 1}
  round2: {after: rungs/answers, learn: more, share: 2}
  round3: {after: rungs/round2, learn: more, share: 2}
  round4: {after: rungs/round3, learn: more, share: 1}
  round5: {after: rungs/round4, learn: more, share: 1}

rollouts:
  validation_samples: 16
  layers: auto  # whose hidden states are stored for the probe
  sampling: &sampling {temperature: 0.7, batch: 16, dtype: auto}

checks: {alike_labels: warn}  # a trained model may get all its training problems right

search: *sampling

searches:
  untouched: {method: greedy, policy: models/base, batch: 64}
  greedy: {method: greedy, batch: 64}
  majority: {method: sample, n: 8}
  weighted: {method: sample, n: 8, verifier: probe, versus: majority}
  best:
    method: sample
    verifier: probe
    versus: untouched
    calibrate: true  # gives each answer a confidence
    # The cheapest wins that is not clearly worse than the best on validation. If time is short,
    # the last ones are taken out.
    choose:
      greedy: {method: greedy, batch: 64}
      weighted-4: {n: 4, normalise: odds}
      weighted-8: {n: 8, normalise: odds}
      when-unsure-8: {escalate: [greedy, weighted-8]}
      with-greedy-8: {n: 8, normalise: odds, with_greedy: true}
      weighted-16: {n: 16, normalise: odds}
      when-unsure-16: {escalate: [greedy, weighted-4, weighted-16]}
      # Tried only if the probe can tell good beginnings from bad ones.
      widening: {method: widening, root_width: 2, width: 1, fading: 0.85, avoid_repeats: true,
                 rounds: 64, aggregate: best, least_auroc: 0.65}
      beam: {method: beam, beam: 2, root_width: 8, width: 4, least_auroc: 0.65}
      against-16: {n: 16, normalise: logit}
      best-of-16: {n: 16, aggregate: best}
      majority-16: {n: 16, aggregate: majority}
      cool-8: {n: 8, normalise: odds, temperature: 0.4}
      warm-8: {n: 8, normalise: odds, temperature: 1.0}
