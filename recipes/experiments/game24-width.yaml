# TS-LLM's ablation of the tree's width.
pairs: {}
embedders: {}
rounds: {}

search: {method: mcts-rollout, temperature: 0.6, c_init: 0.3, verifier: value}

searches:
  width-6: {width: 6}
  width-20: {width: 20}
  width-50: {width: 50}

recommended: width-20
