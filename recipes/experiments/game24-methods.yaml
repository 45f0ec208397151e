# Every method on the default recipe's models, at 1,500 sampled tokens a puzzle.
rounds: {}

search: {temperature: 0.6, budget: 1500, root_width: 40, width: 8, verifier: value, aggregate: best}

searches:
  best-of-n: {method: sample, temperature: 0.45}
  greedy: {method: greedy}
  tree-sample: {method: tree-sample, n: 32}
  beam: {method: beam, beam: 8, width: 4}
  dfs: {method: dfs, n: 8, prune_ratio: 0.5, prune_value: 0.03}
  mcts: {method: mcts, n: 4, c_init: 0.3}
  mcts-alpha: {method: mcts-alpha, c_init: 0.3}
  mcts-rollout: {method: mcts-rollout, n: 4, c_init: 0.3}
  best-first: {method: best-first, n: 8, root_width: 60, width: 12, merge: embedding,
               embedder: steps}
  litesearch: {method: litesearch, root_width: 50, width: 16, expected_accuracy: 0.99,
               merge: embedding, embedder: steps}
  mcts-simulate: {method: mcts-simulate, root_width: 20, width: 6, rollouts: 1}
  widening: {method: widening, root_width: 6, width: 2, versus: litesearch}
  dvts: {method: dvts, beam: 4, root_width: 12, width: 6}
  rebase: {method: rebase, n: 32, rebase_temperature: 0.05}
