# A tree search against best-of-N on puzzles that an early step decides, in under an hour.
extends: custom

task: {name: countdown, options: {puzzles: 4400, cards: 20}}

data: {files: {}, columns: {}, validation_size: 150, test_size: 300}

base: {model: HuggingFaceTB/SmolLM2-135M-Instruct}

sft: {lora: {rank: 32, alpha: 64}, per_problem: 2, epochs: 1, batch_size: 8, schedule: linear,
      checkpoints: 1}

rollouts:
  problems: 800
  samples: 8
  branches: 4
  validation_samples: 8
  layers: auto
  sampling: &sampling {temperature: 0.8, dtype: auto, batch: 32}

verifiers:
  value: {backbone: policy}

search: {<<: *sampling, budget: 800, verifier: value, aggregate: best}

searches:
  greedy: {method: greedy, batch: 64}
  best-of-n:  # its coverage is what sampling until an exact checker passes would solve
    method: sample
    versus: greedy
    choose: {cool: {temperature: 0.5}, usual: {}, warm: {temperature: 1.0}, vote: {aggregate: weighted}}
  tree:
    versus: best-of-n
    choose:
      widening: {method: widening, root_width: 6, width: 2}
      beam: {method: beam, beam: 2, root_width: 16, width: 4}

recommended: tree
