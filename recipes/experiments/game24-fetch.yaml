# Fetch's ablation on the Game of 24: merging, variance reduction, and both.
data.limit: {test: 120}

verifiers:
  monte-carlo: &plain {batch_size: 48, optimiser: muon, learning_rate: 2.0e-3, schedule: linear,
                       head_learning_rate: 1.0e-3}
  value: {<<: *plain, td_lambda: 0.5, td_warmup: 300, uncertainty: {components: 10}}
  second: {<<: *plain, td_lambda: 0.5, td_warmup: 300, seed: 1}

rounds: {}

search: {temperature: 0.6, aggregate: best, merge: none, verifier: monte-carlo, embedder: steps}

searches:
  best-first: &best-first {method: best-first, width: 20, versus: best-first}
  best-first-exact: {<<: *best-first, merge: exact}
  best-first-merged: {<<: *best-first, merge: embedding}
  best-first-steadied: {<<: *best-first, verifier: [value, second]}
  best-first-both: {<<: *best-first, merge: embedding, verifier: [value, second]}

  beam: &beam {method: beam, beam: 5, root_width: 20, width: 5, versus: beam}
  beam-exact: {<<: *beam, merge: exact}
  beam-merged: {<<: *beam, merge: embedding}
  beam-steadied: {<<: *beam, verifier: [value, second]}
  beam-both: {<<: *beam, merge: embedding, verifier: [value, second]}

  litesearch: &litesearch {method: litesearch, width: 20, versus: litesearch}
  litesearch-exact: {<<: *litesearch, merge: exact}
  litesearch-merged: {<<: *litesearch, merge: embedding}
  litesearch-steadied: {<<: *litesearch, verifier: [value, second]}
  litesearch-both: {<<: *litesearch, merge: embedding, verifier: [value, second]}

  mcts-simulate: &mcts-simulate {method: mcts-simulate, root_width: 16, width: 4, rollouts: 1,
                                 min_rounds: 20, n: 2, rounds: 40, versus: mcts-simulate}
  mcts-simulate-exact: {<<: *mcts-simulate, merge: exact}
  mcts-simulate-merged: {<<: *mcts-simulate, merge: embedding}
  mcts-simulate-steadied: {<<: *mcts-simulate, verifier: [value, second]}
  mcts-simulate-both: {<<: *mcts-simulate, merge: embedding, verifier: [value, second]}

recommended: best-first-both
