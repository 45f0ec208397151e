# Train on MATH and evaluate on MATH500, with UVM's sampling and search.
# It needs 25 GB on a GPU, and room for its batches.
extends: gsm8k

task: {name: math, chat: false}

data:
  files:
    train: data/raw/math/train.jsonl
    test: data/raw/math/test500.jsonl
  columns: {}
  validation_size: 500
  clean: true  # two training problems have an empty box for an answer

base: {model: Qwen/Qwen2.5-Math-1.5B}

sft: {epochs: 2, checkpoints: 1, batch_size: 4, accumulation: 32, learning_rate: 2.0e-5,
      schedule: linear, gradient_checkpointing: true}

rollouts:
  samples: 50
  sampling: {top_p: 0.98, backend: vllm, dtype: bfloat16}

verifiers:
  value: {batch_size: 8, accumulation: 64, learning_rate: 2.0e-5, head_learning_rate: 2.0e-4,
          schedule: linear, gradient_checkpointing: true, uncertainty: {components: 10}}

search: {beam: 32, root_width: 256, width: 8, merge: none, depth: 20, top_p: 0.98,
         backend: vllm, dtype: bfloat16, batch: 16}

searches:
  greedy: {method: greedy}
  beam: {verifier: value, seeds: [0, 1, 2]}
  thompson: {verifier: value, select: thompson, seeds: [0, 1, 2], versus: beam}
