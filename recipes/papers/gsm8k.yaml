# GSM8K. Sampling, data sizes and searches follow the papers; the model is a
# small recent one, where theirs were Llama 2 7B, Llama 3 8B and Mistral 7B.
# It needs 25 GB on a GPU, and room for its batches.
extends: custom

task: {name: gsm8k, chat: false, shots: 0}

data:
  files:
    train: data/raw/gsm8k/train.jsonl
    test: data/raw/gsm8k/test.jsonl
  columns: {}
  validation_size: 500
  clean: true  # a training problem is a test problem with other names and numbers

base: {model: Qwen/Qwen2.5-1.5B}

sft: {epochs: 3, checkpoints: 3, batch_size: 16, accumulation: 8, learning_rate: 2.0e-5}

rollouts:
  samples: 100
  keep: 17
  sampling: {temperature: 0.7, top_k: 100, backend: vllm, dtype: bfloat16}

verifiers:
  value:
    batch_size: 16
    accumulation: 8
    learning_rate: 2.0e-5
    head_learning_rate: 2.0e-4
    head_width: 1536
    uncertainty: {components: 10}

search: {temperature: 0.8, backend: vllm, dtype: bfloat16, batch: 128}

searches:
  # TS-LLM's table 2. Its trees are 6 wide and 8 deep, and its votes get about as many tokens.
  greedy: {method: greedy}
  mcts-alpha: {<<: &tree {width: 6, depth: 8, temperature: 1.0, top_k: 100, verifier: value},
               method: mcts-alpha, reward_span: 2}
  mcts-rollout: {<<: *tree, method: mcts-rollout, reward_span: 2}
  mcts: {<<: *tree, method: mcts, reward_span: 2}
  bfs: {<<: *tree, method: beam, beam: 1}
  dfs: {<<: *tree, method: dfs}
  majority: {<<: &vote {n: 5, temperature: 1.0, top_k: 100}, method: sample}
  weighted: {<<: *vote, method: sample, verifier: value, normalise: minmax}
  tree-majority: {<<: *tree, method: tree-sample, n: 5, verifier: null}
  tree-weighted: {<<: *tree, method: tree-sample, n: 5, normalise: minmax}

  beam: {method: beam, beam: 5, width: 5, verifier: value}

  # UVM's table 1
  wide-beam: &uvm {method: beam, beam: 32, root_width: 256, width: 8, merge: none, depth: 10,
                   temperature: 0.7, top_k: 50, batch: 16, verifier: value}
  thompson: {<<: *uvm, select: thompson, versus: wide-beam}
