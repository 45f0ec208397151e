# Your own model and problems: a trial, a probe, and the search that wins on validation.
extends: custom

task:
  name: custom  # the trial adds the grader, prompt and examples; it keeps any that you set

trials:
  first: {problems: 24, samples: 2}

data:
  files:
    train: data/raw/problems.csv  # validation and test are held out of it, unless you name them
  columns: {}  # for unusual names: {question: Aufgabe, answer: Lösung}
  validation_size: 0.15
  test_size: 0.2

base: {model: HuggingFaceTB/SmolLM2-360M-Instruct}

sft: {epochs: 0}  # above 0, the model is first fine-tuned on the file's worked solutions

rollouts:
  samples: 8
  validation_samples: 8
  layers: auto  # whose hidden states are stored for the probe
  sampling: &sampling {temperature: 0.7, max_tokens: 256, batch: 16, dtype: auto}

pools:
  test: {samples: 8}  # sampled once, and replayed by every vote below

verifiers:
  probe: {backbone: policy}

search: *sampling

searches:
  greedy: {method: greedy, batch: 64}
  majority: {method: sample, n: 8}
  weighted: {method: sample, n: 8, verifier: probe, versus: majority}
  best:
    verifier: probe
    calibrate: true  # gives each answer a confidence
    choose:  # the cheapest that is not clearly worse than the best on validation
      weighted: {method: sample, n: 8}
      greedy: {method: greedy, batch: 64}
      odds: {method: sample, n: 8, normalise: odds}
      majority: {method: sample, n: 8, aggregate: majority}
      beam: {method: beam, beam: 2, width: 4}

recommended: best
