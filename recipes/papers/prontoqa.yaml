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
  sampling: {top_k: 100, backend: vllm, dtype: bfloat16}

verifiers:
  value: {epochs: 3, batch_size: 16, accumulation: 8, learning_rate: 2.0e-5, score_range: [-1, 1]}

search: {width: 6, top_k: 100, c_init: 0.3, backend: vllm, dtype: bfloat16, batch: 128}

searches:
  greedy: {method: greedy}
  majority: {method: sample, n: 10}
  beam: {method: beam, beam: 1, verifier: value}
  mcts-alpha: {method: mcts-alpha, verifier: value}
