# The only description of the pipeline. Settings, and the entries of every `foreach`, are in
# params.yaml. Each stage lists the library code that its results depend on.
stages:
  read:
    foreach: ${data.files}
    do:
      cmd: python stages/read.py ${key}
      deps: ["${item}", stages/read.py, src/branchwise/tasks, plugins]
      params: [task, data.columns]
      outs: ["data/sources/${key}.jsonl"]

  prepare:
    cmd: python stages/prepare.py
    deps: [data/sources, stages/prepare.py, src/branchwise/tasks, plugins]
    params: [seed, task, data]
    outs: [data/problems, data/practice.jsonl, data/task.json]

  validate-problems:
    cmd: python stages/validate.py problems
    deps:
      - data/problems
      - data/practice.jsonl
      - stages/validate.py
      - src/branchwise/pipeline/validation.py
    outs: [data/checks/problems.json, reports/data-docs/problems]

  base:
    cmd: python stages/base.py
    deps:
      - data/checks/problems.json
      - data/problems/train.jsonl
      - data/practice.jsonl
      - data/task.json
      - stages/base.py
      - src/branchwise/models
      - src/branchwise/tasks/format.py
      - src/branchwise/training/base.py
      - src/branchwise/training/examples.py
      - src/branchwise/training/loop.py
      - src/branchwise/training/optimisers.py
      - src/branchwise/training/settings.py
      - src/branchwise/training/tokenizer.py
    params: [seed, base]
    outs: [models/base, reports/curves/base.json]

  sft:
    cmd: python stages/sft.py
    deps:
      - models/base
      - data/problems/train.jsonl
      - data/practice.jsonl
      - data/task.json
      - stages/sft.py
      - src/branchwise/models
      - src/branchwise/tasks/format.py
      - src/branchwise/training/examples.py
      - src/branchwise/training/loop.py
      - src/branchwise/training/optimisers.py
      - src/branchwise/training/settings.py
      - src/branchwise/training/sft.py
    params: [seed, sft]
    outs: [models/policy, models/checkpoints, reports/curves/sft.json]

  rollouts:
    cmd: python stages/rollouts.py
    deps:
      - models/policy
      - models/checkpoints
      - data/problems/train.jsonl
      - data/problems/validation.jsonl
      - stages/rollouts.py
      - src/branchwise/engine
      - src/branchwise/labelling/journalling.py
      - src/branchwise/labelling/rollouts.py
      - src/branchwise/labelling/settings.py
      - src/branchwise/models
      - src/branchwise/search
      - src/branchwise/solver
      - src/branchwise/tasks
    params: [seed, rollouts]
    outs: [data/rollouts.parquet]

  label:
    cmd: python stages/label.py
    deps:
      - data/rollouts.parquet
      - data/problems/train.jsonl
      - data/problems/validation.jsonl
      - stages/label.py
      - src/branchwise/labelling/outcomes.py
      - src/branchwise/tasks
      - plugins
    params: [task]
    outs: [data/labels.parquet]

  validate-labels:
    cmd: python stages/validate.py labels
    deps:
      - data/problems
      - data/rollouts.parquet
      - data/labels.parquet
      - stages/validate.py
      - src/branchwise/pipeline/validation.py
    outs: [data/checks/labels.json, reports/data-docs/labels]

  step-labels:
    foreach: ${step_labels}
    do:
      cmd: python stages/step_labels.py ${key}
      deps:
        - models/policy
        - data/checks/labels.json
        - data/labels.parquet
        - data/problems
        - data/raw
        - stages/step_labels.py
        - src/branchwise/engine
        - src/branchwise/labelling
        - src/branchwise/models
        - src/branchwise/search
        - src/branchwise/solver
        - src/branchwise/tasks
        - plugins
      params: [seed, "step_labels.${key}"]
      outs: ["data/step-labels/${key}.parquet"]

  verifier:
    foreach: ${verifiers}
    do: &verifier
      cmd: python stages/verifier.py ${key}
      deps:
        - models/base
        - models/policy
        - data/checks/labels.json
        - data/labels.parquet
        - data/step-labels
        - stages/verifier.py
        - src/branchwise/models
        - src/branchwise/reports/diagnostics.py
        - src/branchwise/tasks/format.py
        - src/branchwise/training
        - src/branchwise/verifiers
      params: [seed, "verifiers.${key}"]
      outs:
        - models/verifiers/${key}
        - reports/curves/verifier-${key}.json
        - reports/diagnostics/verifier-${key}.json

  head:
    foreach: ${heads}
    do:
      <<: *verifier
      deps:
        - models/verifiers/${item.verifier}
        - data/labels.parquet
        - data/step-labels
        - stages/verifier.py
        - src/branchwise/models
        - src/branchwise/reports/diagnostics.py
        - src/branchwise/tasks/format.py
        - src/branchwise/training
        - src/branchwise/verifiers
      params: [seed, "heads.${key}"]

  pairs:
    foreach: ${pairs}
    do:
      cmd: python stages/pairs.py ${key}
      deps:
        - models/policy
        - models/verifiers
        - data/problems/train.jsonl
        - stages/pairs.py
        - src/branchwise/engine
        - src/branchwise/labelling
        - src/branchwise/models
        - src/branchwise/search
        - src/branchwise/solver
        - src/branchwise/tasks
        - src/branchwise/verifiers
      params: [seed, "pairs.${key}"]
      outs: ["data/pairs/${key}.parquet"]

  validate-pairs:
    foreach: ${pairs}
    do:
      cmd: python stages/validate.py pairs-${key}
      deps:
        - data/problems
        - data/pairs/${key}.parquet
        - stages/validate.py
        - src/branchwise/pipeline/validation.py
      outs: ["data/checks/pairs-${key}.json", "reports/data-docs/pairs-${key}"]

  embedder:
    foreach: ${embedders}
    do:
      cmd: python stages/embedder.py ${key}
      deps:
        - models/base
        - data/checks/pairs-${item.pairs}.json
        - data/pairs/${item.pairs}.parquet
        - stages/embedder.py
        - src/branchwise/models
        - src/branchwise/training
      params: [seed, "embedders.${key}"]
      outs:
        - models/embedders/${key}
        - reports/curves/embedder-${key}.json
        - reports/diagnostics/embedder-${key}.json

  search:
    foreach: ${searches}
    do:
      cmd: python stages/search.py ${key}
      deps:
        - models/policy
        - models/verifiers
        - models/embedders
        - data/problems
        - stages/search.py
        - src/branchwise/engine
        - src/branchwise/models
        - src/branchwise/reports/runs.py
        - src/branchwise/reports/statistics.py
        - src/branchwise/search
        - src/branchwise/solver
        - src/branchwise/tasks
        - src/branchwise/verifiers
        - plugins
      params: [seed, search, "searches.${key}"]
      outs: ["reports/runs/${key}"]

  report:
    cmd: python stages/report.py
    deps: [reports/runs, reports/diagnostics, stages/report.py, src/branchwise/reports]
    params: [searches]
    outs:
      - reports/plots
      - reports/results.md: {cache: false}
    metrics:
      - reports/metrics.json: {cache: false}

plots:
  - Accuracy against sampled tokens:
      template: scatter
      x: tokens
      y: {reports/plots/runs.json: accuracy}
  - Accuracy by run:
      template: bar_horizontal
      x: accuracy
      y: {reports/plots/runs.json: run}
  - Calibration of the verifiers, by step:
      template: scatter
      x: score
      y: {reports/plots/calibration.json: correct}
  - reports/curves: {x: step, y: loss}
