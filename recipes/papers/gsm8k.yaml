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
  sampling: {top_k: 100, backend: vllm, dtype: bfloat16}

verifiers:
  value:
    batch_size: 16
    accumulation: 8
    learning_rate: 2.0e-5
    head_learning_rate: 2.0e-4
    uncertainty: {components: 10}

search: {temperature: 0.8, backend: vllm, dtype: bfloat16, batch: 128}

searches:
  greedy: {method: greedy}
  majority: {method: sample, n: 10}
  best-of-n: {method: sample, n: 10, aggregate: best, verifier: value}
  beam: {method: beam, beam: 5, width: 5, verifier: value}
  mcts-alpha: {method: mcts-alpha, width: 6, reward_span: 2, verifier: value}
  wide-beam: &uvm {method: beam, beam: 32, root_width: 256, width: 8, merge: none, depth: 10,
                   temperature: 0.7, top_k: 50, batch: 16, verifier: value}
  thompson: {<<: *uvm, select: thompson, versus: wide-beam}
