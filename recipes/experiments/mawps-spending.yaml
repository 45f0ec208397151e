# The ways to spend tokens, side by side at about 350 tokens for each word problem.
extends: mawps

pools:
  test: {samples: 8}

search: {temperature: 0.7, max_tokens: 128, step_tokens: 64, dtype: auto, batch: 48, cache_mb: 1600,
         keep_draws: .progress/draws, verifier: probe}

searches:
  majority: &plain {method: sample, n: 5, verifier: null}
  weighted: {method: sample, n: 5}
  confidence: {method: sample, n: 5, verifier: confidence, normalise: odds}
  self-certainty: {method: sample, n: 5, verifier: self-certainty, normalise: odds}
  window: {<<: *plain, n: 8, early_stop: window, window: 2}
  beta: {<<: *plain, n: 8, early_stop: beta, stop_confidence: 0.85, wave: 1}
  weighted-beta: {method: sample, n: 8, early_stop: beta, stop_confidence: 0.7, wave: 1,
                  calibrate: true}
  file-budget: {method: sample, n: 8, file_budget: 102000, wave: 1}
  deepconf: {method: deepconf, n: 6, warm_up: 3, keep_share: 0.7}
  particle: {method: particle, n: 5}
  entropic: {method: particle, n: 5, entropic: true}
  widening: {method: widening, width: 2, budget: 500}
  beam: {method: beam, beam: 2, root_width: 4, width: 3}

recommended: weighted-beta
