# PrOntoQA, with TS-LLM's training and search settings.
# It needs 25 GB on a GPU, and room for its batches.
extends: gsm8k

task: {name: prontoqa, chat: false, shots: 0}

data:
  files:
    train: data/raw/prontoqa/all.jsonl
    test: data/raw/prontoqa/test.jsonl
  columns: {}
  validation_size: 200
  clean: true  # all.jsonl holds the test problems too

sft: {epochs: 1, checkpoints: 1, batch_size: 16, accumulation: 8, learning_rate: 2.0e-5}

rollouts:
  samples: 50
  sampling: {temperature: 0.7, top_k: 100, backend: vllm, dtype: bfloat16}

verifiers:
  value: {epochs: 3, batch_size: 16, accumulation: 8, learning_rate: 2.0e-5, score_range: [-1, 1],
          head_width: 1536}

search: {width: 6, depth: 15, top_k: 100, c_init: 0.3, backend: vllm, dtype: bfloat16, batch: 128}

searches:  # TS-LLM's table 2
  greedy: {method: greedy}
  mcts-alpha: {method: mcts-alpha, verifier: value}
  mcts-rollout: {method: mcts-rollout, verifier: value}
  mcts: {method: mcts, verifier: value}
  bfs: {method: beam, beam: 1, verifier: value}
  dfs: {method: dfs, verifier: value}
  majority: {method: sample, n: 4}
  weighted: {method: sample, n: 4, normalise: minmax, verifier: value}
  tree-majority: {method: tree-sample, n: 4}
  tree-weighted: {method: tree-sample, n: 4, normalise: minmax, verifier: value}

recommended: mcts-alpha
