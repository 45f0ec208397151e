# The only description of the pipeline. Settings, and the entries of every `foreach`, are in
# params.yaml. Each stage lists the library code that its results depend on. `meta` is for flows:
# how many GPUs a stage takes where there are any, whether workers can share it as shards, and
# whether it has to stay on the coordinator.
stages:
  read:
    foreach: ${data.files}
    do:
      cmd: python stages/read.py ${key}
      meta: {local: true}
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
      - data/task.json
      - stages/validate.py
      - src/branchwise/pipeline/validation.py
    outs: [data/checks/problems.json, reports/data-docs/problems]

  base:
    cmd: python stages/base.py
    meta: {gpus: 1}
    deps:
      - data/checks/problems.json
      - data/problems/train.jsonl
      - data/practice.jsonl
      - data/task.json
      - stages/base.py
      - src/branchwise/models
      - src/branchwise/tasks/format.py
      - src/branchwise/training/base.py
      - src/branchwise/training/batches.py
      - src/branchwise/training/examples.py
      - src/branchwise/training/loop.py
      - src/branchwise/training/optimisers.py
      - src/branchwise/training/settings.py
      - src/branchwise/training/tokenizer.py
    params: [seed, base]
    outs: [models/base, reports/curves/base.json]

  sft:
    cmd: python stages/sft.py
    meta: {gpus: 1}
    deps:
      - models/base
      - data/problems/train.jsonl
      - data/practice.jsonl
      - data/task.json
      - stages/sft.py
      - src/branchwise/models
      - src/branchwise/tasks/format.py
      - src/branchwise/training/batches.py
      - src/branchwise/training/examples.py
      - src/branchwise/training/loop.py
      - src/branchwise/training/optimisers.py
      - src/branchwise/training/settings.py
      - src/branchwise/training/sft.py
    params: [seed, sft]
    outs: [models/policy, models/checkpoints, reports/curves/sft.json]

  reward-model:
    foreach: ${reward_models}
    do:
      cmd: python stages/reward_model.py ${key}
      meta: {gpus: 1}
      deps:
        - data/checks/problems.json
        - data/problems
        - data/raw
        - stages/reward_model.py
        - src/branchwise/labelling/preferences.py
        - src/branchwise/models
        - src/branchwise/tasks
        - src/branchwise/training
        - src/branchwise/verifiers/public.py
      params: [seed, task, data.columns, "reward_models.${key}"]
      outs:
        - models/rewards/${key}
        - reports/curves/reward-${key}.json
        - reports/diagnostics/reward-${key}.json

  rollouts:
    cmd: python stages/rollouts.py
    meta: {gpus: 1, sharded: true}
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
    meta: {sharded: true}
    deps:
      - data/rollouts.parquet
      - data/problems/train.jsonl
      - data/problems/validation.jsonl
      - models/rewards
      - stages/label.py
      - src/branchwise/labelling/outcomes.py
      - src/branchwise/tasks
      - src/branchwise/verifiers/public.py
      - plugins
    params: [task, reward]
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

  step-source:
    foreach: ${step_labels}
    do:
      cmd: python stages/step_source.py ${key}
      deps: [data/raw, stages/step_source.py]
      params: ["step_labels.${key}"]
      outs: ["data/checks/steps-${key}.json"]

  step-labels:
    foreach: ${step_labels}
    do:
      cmd: python stages/step_labels.py ${key}
      meta: {gpus: 1, sharded: true}
      deps:
        - models/policy
        - data/checks/labels.json
        - data/labels.parquet
        - data/problems
        - data/checks/steps-${key}.json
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
      meta: {gpus: 1}
      deps:
        - models/base
        - models/policy
        - data/checks/labels.json
        - data/labels.parquet
        - data/step-labels
        - stages/verifier.py
        - src/branchwise/models
        - src/branchwise/pipeline/verifying.py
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
        - src/branchwise/pipeline/verifying.py
        - src/branchwise/reports/diagnostics.py
        - src/branchwise/tasks/format.py
        - src/branchwise/training
        - src/branchwise/verifiers
      params: [seed, "heads.${key}"]

  pairs:
    foreach: ${pairs}
    do:
      cmd: python stages/pairs.py ${key}
      meta: {gpus: 1, sharded: true}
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
        - plugins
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
      meta: {gpus: 1}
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
    do: &search
      cmd: python stages/search.py ${key}
      meta: {gpus: 1, sharded: true}
      deps:
        - models/policy
        - models/verifiers
        - models/embedders
        - models/rewards
        - data/problems
        - stages/search.py
        - src/branchwise/engine
        - src/branchwise/labelling/outcomes.py
        - src/branchwise/models
        - src/branchwise/pipeline/evaluating.py
        - src/branchwise/pipeline/evaluations.py
        - src/branchwise/reports/runs.py
        - src/branchwise/reports/statistics.py
        - src/branchwise/search
        - src/branchwise/solver
        - src/branchwise/tasks
        - src/branchwise/verifiers
        - plugins
      params: [seed, reward, search, "searches.${key}"]
      outs: ["reports/runs/${key}"]

  collect:
    foreach: ${rounds}
    do:
      cmd: python stages/collect.py ${key}
      meta: {gpus: 1, sharded: true}
      deps:
        - ${item.after}/data/labels.parquet
        - ${item.after}/models/policy
        - ${item.after}/models/verifiers
        - models/embedders
        - models/rewards
        - data/problems
        - stages/collect.py
        - src/branchwise/engine
        - src/branchwise/labelling
        - src/branchwise/models
        - src/branchwise/pipeline/validation.py
        - src/branchwise/search
        - src/branchwise/solver
        - src/branchwise/tasks
        - src/branchwise/verifiers
        - plugins
      params: [seed, reward, iteration.collect, "rounds.${key}.after"]
      outs: ["rounds/${key}/data/labels.parquet", "reports/rounds/${key}/collect.json"]

  distil:
    foreach: ${rounds}
    do:
      cmd: python stages/distil.py ${key}
      meta: {gpus: 1}
      deps:
        - rounds/${key}/data/labels.parquet
        - models/base
        - data/problems/train.jsonl
        - data/practice.jsonl
        - data/task.json
        - stages/distil.py
        - src/branchwise/labelling/collecting.py
        - src/branchwise/models
        - src/branchwise/pipeline/distilling.py
        - src/branchwise/tasks/format.py
        - src/branchwise/training
      params: [seed, sft, iteration.distil]
      outs: ["rounds/${key}/models/policy", "reports/rounds/${key}/distil.json"]

  reverify:
    foreach: ${rounds}
    do:
      cmd: python stages/reverify.py ${key}
      meta: {gpus: 1}
      deps:
        - rounds/${key}/data/labels.parquet
        - rounds/${key}/models/policy
        - ${item.after}/models/verifiers
        - models/base
        - data/step-labels
        - stages/reverify.py
        - src/branchwise/models
        - src/branchwise/pipeline/verifying.py
        - src/branchwise/tasks/format.py
        - src/branchwise/training
        - src/branchwise/verifiers
      params: [seed, verifiers, heads, iteration.reverify, "rounds.${key}"]
      outs: ["rounds/${key}/models/verifiers", "reports/rounds/${key}/reverify.json"]

  evaluate-round:
    foreach: ${rounds}
    do:
      <<: *search
      deps:
        - rounds/${key}/models
        - ${item.after}/models/policy
        - ${item.after}/models/verifiers
        - models/embedders
        - models/rewards
        - data/problems
        - stages/search.py
        - src/branchwise/engine
        - src/branchwise/labelling/outcomes.py
        - src/branchwise/models
        - src/branchwise/pipeline/evaluating.py
        - src/branchwise/pipeline/evaluations.py
        - src/branchwise/reports/runs.py
        - src/branchwise/reports/statistics.py
        - src/branchwise/search
        - src/branchwise/solver
        - src/branchwise/tasks
        - src/branchwise/verifiers
        - plugins
      params: [seed, reward, search, "searches.${recommended}", iteration.evaluate]
      outs: ["reports/rounds/${key}/runs"]

  baseline:
    foreach: ${baselines}
    do:
      cmd: python stages/baseline.py ${key}
      meta: {gpus: 1}
      deps:
        - models/base
        - models/policy
        - models/verifiers
        - models/rewards
        - data/labels.parquet
        - data/problems/train.jsonl
        - data/practice.jsonl
        - stages/baseline.py
        - src/branchwise/engine
        - src/branchwise/labelling
        - src/branchwise/models
        - src/branchwise/pipeline/baselines.py
        - src/branchwise/pipeline/distilling.py
        - src/branchwise/search
        - src/branchwise/solver
        - src/branchwise/tasks
        - src/branchwise/training
        - src/branchwise/verifiers
        - plugins
      params: [seed, reward, sft, iteration.distil, "baselines.${key}"]
      outs: ["models/baselines/${key}", "reports/baselines/${key}/training.json"]

  evaluate-baseline:
    foreach: ${baselines}
    do:
      <<: *search
      deps:
        - models/baselines/${key}
        - models/verifiers
        - models/embedders
        - models/rewards
        - data/problems
        - stages/search.py
        - src/branchwise/engine
        - src/branchwise/labelling/outcomes.py
        - src/branchwise/models
        - src/branchwise/pipeline/evaluating.py
        - src/branchwise/pipeline/evaluations.py
        - src/branchwise/reports/runs.py
        - src/branchwise/reports/statistics.py
        - src/branchwise/search
        - src/branchwise/solver
        - src/branchwise/tasks
        - src/branchwise/verifiers
        - plugins
      params: [seed, reward, search, "searches.${recommended}"]
      outs: ["reports/baselines/${key}/runs"]

  report:
    cmd: python stages/report.py
    meta: {local: true}
    deps:
      - reports/runs
      - reports/rounds
      - reports/baselines
      - reports/diagnostics
      - stages/report.py
      - src/branchwise/pipeline/evaluations.py
      - src/branchwise/pipeline/reporting.py
      - src/branchwise/reports
    params: [searches, rounds, baselines, recommended]
    outs:
      - reports/plots
      - reports/tables
      - reports/report.html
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
  - Accuracy by round:
      x: round
      y: {reports/plots/rounds.json: [greedy, search]}
  - Calibration of the verifiers, by step:
      template: scatter
      x: score
      y: {reports/plots/calibration.json: correct}
  - reports/curves: {x: step, y: loss}
