# TS-LLM's table 2 for the Game of 24, on its split: trees that are 20 wide, and votes of as many tokens.
extends: game24

pairs: {}
embedders: {}
rounds: {}

search: {width: 20, temperature: 1.0, top_k: 100, reward_span: 2}

searches:
  greedy: {method: greedy}
  mcts-alpha: {method: mcts-alpha, verifier: value}
  mcts-rollout: {method: mcts-rollout, verifier: value}
  mcts: {method: mcts, verifier: value}
  bfs: {method: beam, beam: 1, verifier: value}
  dfs: {method: dfs, verifier: value}
  majority: {method: sample, n: 10}
  weighted: {method: sample, n: 10, normalise: minmax, verifier: value}
  tree-majority: {method: tree-sample, n: 10}
  tree-weighted: {method: tree-sample, n: 10, normalise: minmax, verifier: value}

recommended: mcts-rollout
