# TS-LLM's iteration on GSM8K, with its model, both ways of retraining the verifier, and its
# rejection-sampling baseline.
# It needs 27 GB on each of 4 GPUs, and room for its batches.
extends: gsm8k

base: {model: meta-llama/Llama-2-7b-hf}

verifiers:
  value: {epochs: 3, batch_size: 16, accumulation: 8, learning_rate: 2.0e-5, score_range: [-1, 1],
          head_width: 4096, gradient_checkpointing: true}

iteration.collect:
  search: {n: 12, width: 6, depth: 8, trees: cleared, top_k: 100, backend: vllm, dtype: bfloat16}
  paths: returned
iteration.distil: {keep: 12}

rounds:
  r1: {after: .}
  r1-continued: {after: ., mode: continue}

# 7,000 problems, 100 tokens a solution, and 50 or 100 solutions a problem.
baselines:
  rejection: &rft {method: rejection, tokens: 35000000, keep: 50,
                   sampling: {backend: vllm, dtype: bfloat16}}
  rejection-100: {<<: *rft, tokens: 70000000, keep: 100}

search: {top_k: 100, backend: vllm, dtype: bfloat16, batch: 128}

searches:
  greedy: {method: greedy}
  mcts-alpha: {method: mcts-alpha, width: 6, depth: 8, verifier: value}

recommended: mcts-alpha

compute: {fsdp: true}
flows: {gpus: {sft: 4, verifier: 4, distil: 4, reverify: 4, baseline: 4}}
