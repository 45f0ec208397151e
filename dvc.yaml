# The only description of the pipeline. Settings, and the entries of every `foreach`, are in
# params.yaml. `meta` is for flows: how many GPUs a stage takes where there are any, and whether it
# has to stay on the coordinator.
stages:
  # It writes a file for each stage that depends on one: the hashes of the code that the stage can
  # reach, and the versions of its outside models and of the libraries that grade.
  inputs:
    cmd: python stages/inputs.py
    meta: {local: true}
    always_changed: true
    outs:
      - inputs: {cache: false, persist: true}

  trial:
    foreach: ${trials}
    do:
      cmd: python stages/trial.py ${key}
      meta: {gpus: 1, local: true}
      deps: ["inputs/trial@${key}.json", data/raw]
      params: [seed, task, data, base, rollouts.sampling, "trials.${key}"]
      outs: ["reports/trials/${key}.json"]

  read:
    foreach: ${data.files}
    do:
      cmd: python stages/read.py ${key}
      meta: {local: true}
      deps: ["inputs/read@${key}.json", "${item}", reports/trials]
      params: [task, data.columns]
      outs: ["data/sources/${key}.jsonl"]

  prepare:
    cmd: python stages/prepare.py
    meta: {local: true}
    deps: [inputs/prepare.json, data/raw, data/sources, reports/trials]
    params: [seed, task, data]
    outs:
      - data/problems
      - data/practice.jsonl
      - data/task.json
      - data/verdicts.jsonl
      - data/splits.json: {persist: true}

  validate-problems:
    cmd: python stages/validate.py problems
    deps: [inputs/validate-problems.json, data/problems, data/practice.jsonl, data/task.json]
    outs: [data/checks/problems.json, reports/data-docs/problems]

  base:
    cmd: python stages/base.py
    meta: {gpus: 1}
    deps:
      - inputs/base.json
      - data/checks/problems.json
      - data/problems/train.jsonl
      - data/practice.jsonl
      - data/task.json
    params: [seed, base]
    outs: [models/base, reports/curves/base.json, reports/lineage/base.json]

  # It writes the sizes that it settled into params.yaml, so it stays on the coordinator.
  rung:
    foreach: ${rungs}
    do:
      cmd: python stages/rung.py ${key}
      meta: {gpus: 1, local: true}
      deps:
        - inputs/rung@${key}.json
        - ${item.after}
        - data/problems/train.jsonl
        - data/problems/validation.jsonl
      params: [seed, task, adapting, rollouts.sampling, "rungs.${key}"]
      outs: ["rungs/${key}"]

  sft:
    cmd: python stages/sft.py
    meta: {gpus: 1}
    deps:
      - inputs/sft.json
      - models/base
      - rungs
      - data/problems/train.jsonl
      - data/practice.jsonl
      - data/task.json
    params: [seed, sft]
    outs: [models/policy, models/checkpoints, reports/curves/sft.json, reports/lineage/sft.json]

  reward-model:
    foreach: ${reward_models}
    do:
      cmd: python stages/reward_model.py ${key}
      meta: {gpus: 1}
      deps: ["inputs/reward-model@${key}.json", data/checks/problems.json, data/problems, data/raw]
      params: [seed, task, data.columns, "reward_models.${key}"]
      outs:
        - models/rewards/${key}
        - reports/curves/reward-${key}.json
        - reports/diagnostics/reward-${key}.json
        - reports/lineage/reward-model@${key}.json

  samples:
    cmd: python stages/samples.py
    meta: {local: true}
    deps: [inputs/samples.json, data/raw, data/problems, rungs]
    params: [task, data.columns, rollouts]
    outs: [data/samples.json]

  rollouts:
    cmd: python stages/rollouts.py
    meta: {gpus: 1}
    deps:
      - inputs/rollouts.json
      - models/policy
      - models/checkpoints
      - data/problems/train.jsonl
      - data/problems/validation.jsonl
      - data/samples.json
    params: [seed, rollouts]
    outs: [data/rollouts.parquet, data/states.parquet]

  pool:
    foreach: ${pools}
    do:
      cmd: python stages/pool.py ${key}
      meta: {gpus: 1}
      deps: ["inputs/pool@${key}.json", models/policy, "data/problems/${key}.jsonl"]
      params: [seed, rollouts, "pools.${key}"]
      outs: ["data/pools/${key}"]

  label:
    cmd: python stages/label.py
    deps:
      - inputs/label.json
      - data/rollouts.parquet
      - data/problems/train.jsonl
      - data/problems/validation.jsonl
      - models/rewards
    params: [task, reward]
    outs: [data/labels.parquet]

  validate-labels:
    cmd: python stages/validate.py labels
    deps: [inputs/validate-labels.json, data/problems, data/rollouts.parquet, data/labels.parquet]
    outs: [data/checks/labels.json, reports/data-docs/labels]

  step-source:
    foreach: ${step_labels}
    do:
      cmd: python stages/step_source.py ${key}
      deps: ["inputs/step-source@${key}.json", data/raw]
      params: ["step_labels.${key}"]
      outs: ["data/checks/steps-${key}.json"]

  step-labels:
    foreach: ${step_labels}
    do:
      cmd: python stages/step_labels.py ${key}
      meta: {gpus: 1}
      deps:
        - inputs/step-labels@${key}.json
        - models/policy
        - data/checks/labels.json
        - data/labels.parquet
        - data/problems
        - data/checks/steps-${key}.json
      params: [seed, "step_labels.${key}"]
      outs: ["data/step-labels/${key}.parquet"]

  verifier:
    foreach: ${verifiers}
    do: &verifier
      cmd: python stages/verifier.py ${key}
      meta: {gpus: 1}
      deps:
        - inputs/verifier@${key}.json
        - models/base
        - models/policy
        - data/checks/labels.json
        - data/labels.parquet
        - data/states.parquet
        - data/step-labels
        - data/verdicts.jsonl
      params: [seed, rollouts, "verifiers.${key}"]
      outs:
        - models/verifiers/${key}
        - reports/curves/verifier-${key}.json
        - reports/diagnostics/verifier-${key}.json
        - reports/lineage/verifier@${key}.json

  head:
    foreach: ${heads}
    do:
      <<: *verifier
      deps:
        - inputs/head@${key}.json
        - models/policy
        - models/verifiers/${item.verifier}
        - data/labels.parquet
        - data/states.parquet
        - data/step-labels
        - data/verdicts.jsonl
      params: [seed, "heads.${key}"]
      outs:
        - models/verifiers/${key}
        - reports/curves/verifier-${key}.json
        - reports/diagnostics/verifier-${key}.json
        - reports/lineage/head@${key}.json

  pairs:
    foreach: ${pairs}
    do:
      cmd: python stages/pairs.py ${key}
      meta: {gpus: 1}
      deps:
        - inputs/pairs@${key}.json
        - models/policy
        - models/verifiers
        - data/problems/train.jsonl
      params: [seed, "pairs.${key}"]
      outs: ["data/pairs/${key}.parquet"]

  validate-pairs:
    foreach: ${pairs}
    do:
      cmd: python stages/validate.py pairs-${key}
      deps: ["inputs/validate-pairs@${key}.json", data/problems, "data/pairs/${key}.parquet"]
      outs: ["data/checks/pairs-${key}.json", "reports/data-docs/pairs-${key}"]

  embedder:
    foreach: ${embedders}
    do:
      cmd: python stages/embedder.py ${key}
      meta: {gpus: 1}
      deps:
        - inputs/embedder@${key}.json
        - models/base
        - data/checks/pairs-${item.pairs}.json
        - data/pairs/${item.pairs}.parquet
      params: [seed, "embedders.${key}"]
      outs:
        - models/embedders/${key}
        - reports/curves/embedder-${key}.json
        - reports/diagnostics/embedder-${key}.json
        - reports/lineage/embedder@${key}.json

  choose:
    foreach: ${searches}
    do:
      cmd: python stages/choose.py ${key}
      meta: {gpus: 1}
      deps:
        - inputs/choose@${key}.json
        - models/policy
        - models/verifiers
        - models/embedders
        - models/rewards
        - data/problems
        - data/pools
        - data/rollouts.parquet
        - reports/diagnostics
      params: [seed, reward, search, "searches.${key}"]
      outs: ["reports/choices/${key}.json"]

  search:
    foreach: ${searches}
    do: &search
      cmd: python stages/search.py ${key}
      meta: {gpus: 1}
      deps:
        - inputs/search@${key}.json
        - reports/choices/${key}.json
        - models/policy
        - models/verifiers
        - models/embedders
        - models/rewards
        - data/problems
        - data/pools
        - data/rollouts.parquet
      params: [seed, reward, search, "searches.${key}"]
      outs: ["reports/runs/${key}", "reports/lineage/search@${key}.json"]

  evaluate-rung:
    foreach: ${rungs}
    do:
      <<: *search
      deps:
        - inputs/evaluate-rung@${key}.json
        - rungs/${key}
        - data/problems
      params: [seed, search, "searches.${recommended}"]
      outs: ["reports/rungs/${key}"]

  collect:
    foreach: ${rounds}
    do:
      cmd: python stages/collect.py ${key}
      meta: {gpus: 1}
      deps:
        - inputs/collect@${key}.json
        - ${item.after}/data/labels.parquet
        - ${item.after}/models/policy
        - ${item.after}/models/verifiers
        - models/embedders
        - models/rewards
        - data/problems
      params: [seed, reward, iteration.collect, verifiers, "rounds.${key}.after"]
      outs: ["rounds/${key}/data/labels.parquet", "reports/rounds/${key}/collect.json"]

  distil:
    foreach: ${rounds}
    do:
      cmd: python stages/distil.py ${key}
      meta: {gpus: 1}
      deps:
        - inputs/distil@${key}.json
        - rounds/${key}/data/labels.parquet
        - models/base
        - models/policy
        - rungs
        - data/problems/train.jsonl
        - data/practice.jsonl
        - data/task.json
      params: [seed, sft, iteration.distil]
      outs:
        - rounds/${key}/models/policy
        - reports/rounds/${key}/distil.json
        - reports/lineage/distil@${key}.json

  reverify:
    foreach: ${rounds}
    do:
      cmd: python stages/reverify.py ${key}
      meta: {gpus: 1}
      deps:
        - inputs/reverify@${key}.json
        - rounds/${key}/data/labels.parquet
        - rounds/${key}/models/policy
        - ${item.after}/models/verifiers
        - models/base
        - data/step-labels
        - data/labels.parquet
        - data/verdicts.jsonl
      params: [seed, verifiers, heads, iteration.reverify, "rounds.${key}"]
      outs:
        - rounds/${key}/models/verifiers
        - reports/rounds/${key}/reverify.json
        - reports/lineage/reverify@${key}.json

  evaluate-round:
    foreach: ${rounds}
    do:
      <<: *search
      deps:
        - inputs/evaluate-round@${key}.json
        - reports/choices/${recommended}.json
        - rounds/${key}/models
        - ${item.after}/models/policy
        - ${item.after}/models/verifiers
        - models/embedders
        - models/rewards
        - data/problems
        - data/pools
        - data/rollouts.parquet
      params: [seed, reward, search, "searches.${recommended}", iteration.evaluate]
      outs: ["reports/rounds/${key}/runs", "reports/lineage/evaluate-round@${key}.json"]

  baseline:
    foreach: ${baselines}
    do:
      cmd: python stages/baseline.py ${key}
      meta: {gpus: 1}
      deps:
        - inputs/baseline@${key}.json
        - models/base
        - models/policy
        - models/verifiers
        - models/rewards
        - models/checkpoints
        - data/rollouts.parquet
        - data/labels.parquet
        - data/problems/train.jsonl
        - data/practice.jsonl
      params: [seed, reward, sft, iteration.distil, "baselines.${key}"]
      outs:
        - models/baselines/${key}
        - reports/baselines/${key}/training.json
        - reports/lineage/baseline@${key}.json

  evaluate-baseline:
    foreach: ${baselines}
    do:
      <<: *search
      deps:
        - inputs/evaluate-baseline@${key}.json
        - reports/choices/${recommended}.json
        - models/baselines/${key}
        - models/verifiers
        - models/embedders
        - models/rewards
        - data/problems
        - data/pools
        - data/rollouts.parquet
      params: [seed, reward, search, "searches.${recommended}"]
      outs: ["reports/baselines/${key}/runs", "reports/lineage/evaluate-baseline@${key}.json"]

  report:
    cmd: python stages/report.py
    meta: {local: true}
    deps:
      - inputs/report.json
      - reports/runs
      - reports/rungs
      - reports/rounds
      - reports/baselines
      - reports/diagnostics
      - reports/lineage
    params: [searches, rungs, rounds, baselines, recommended]
    outs:
      - reports/plots
      - reports/tables
      - reports/report.html
      - reports/report-trees.html
      - reports/results.md: {cache: false}
      - reports/versions.json: {persist: true}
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
