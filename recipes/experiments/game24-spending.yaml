# The ways to spend tokens, side by side at about 350 tokens a puzzle, on the default recipe's models.
rounds: {}

search: {temperature: 0.6, verifier: value, aggregate: best, budget: 350}

searches:
  majority: &plain {method: sample, temperature: 0.45, verifier: null, aggregate: majority}
  weighted: &scored {method: sample, temperature: 0.45, aggregate: weighted}
  best-of-n: {<<: *scored, aggregate: best}
  confidence: {<<: *scored, verifier: confidence, normalise: odds}
  self-certainty: {<<: *scored, verifier: self-certainty, normalise: odds}
  window: {<<: *plain, budget: 380, early_stop: window, window: 2}
  beta: {<<: *plain, budget: 360, early_stop: beta, stop_confidence: 0.85, wave: 1}
  weighted-beta: {<<: *scored, budget: 550, early_stop: beta, stop_confidence: 0.7, wave: 1}
  file-budget: {<<: *scored, budget: null, file_budget: 126700, wave: 1}
  deepconf: {method: deepconf, warm_up: 3, keep_share: 0.7}
  particle: {method: particle, n: 8, budget: null}
  entropic: {method: particle, n: 8, budget: null, entropic: true, depth: 4}
  widening: {method: widening, root_width: 6, width: 2, budget: 1500}
  beam: {method: beam, beam: 2, root_width: 10, width: 4, budget: null}

recommended: widening
