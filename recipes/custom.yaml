# Your own problems, with a small pretrained model and a fine-tuned verifier that a CPU can train.
task:
  name: custom
  grader: number  # or math, text, choice, truth, or module:Class
  prompt: "{question}\nThink step by step, and end with \"The answer is ...\".\n"
  separator: "\n"

data:
  files:
    train: data/raw/problems.csv  # validation and test are held out of it, unless you name them
  columns: {}  # for unusual names: {question: Aufgabe, answer: Lösung}
  validation_size: 0.1
  test_size: 0.2

base: {model: HuggingFaceTB/SmolLM2-135M-Instruct}

sft: {epochs: 2, batch_size: 8, checkpoints: 2}  # skipped if the file has no worked solutions

rollouts:
  samples: 8
  validation_samples: 4
  sampling: {temperature: 0.8, max_tokens: 200}

step_labels: {}

verifiers:
  value: {epochs: 1, batch_size: 8, learning_rate: 2.0e-5, head_learning_rate: 3.0e-4}

heads: {}
pairs: {}
embedders: {}

iteration: {collect: {}, distil: {}, reverify: {}, evaluate: {}}
rounds: {}  # `r1: {after: .}` trains the models on what search finds

search: {temperature: 0.8, max_tokens: 200}

searches:
  greedy: {method: greedy}
  majority: {method: sample, n: 8}
  beam: {method: beam, beam: 2, width: 4, verifier: value}

recommended: beam

compute: {}
