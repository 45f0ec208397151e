# UVM under distribution shift on a CPU. The policy knows every kind of puzzle. One verifier never
# saw a puzzle with 11, 12 or 13 in it, and the other saw only random tokens (RTN).
data.limit: {test: 150}

verifiers:
  shift: &uvm {batch_size: 48, optimiser: muon, learning_rate: 2.0e-3, head_learning_rate: 1.0e-3,
               schedule: linear, uncertainty: {components: 10}, exclude: &unseen '\b1[1-3]\b'}
  rtn: {<<: *uvm, exclude: null, random_tokens: true, steps: 200}

pairs: {}
embedders: {}
rounds: {}

# As in the paper, identical steps are not merged, and the question gets beam × width samples.
search: {method: beam, beam: 16, root_width: 64, width: 4, merge: none, temperature: 0.8,
         aggregate: weighted, verifier: shift, seeds: [0, 1, 2]}

searches:
  out: &out {only: *unseen, versus: out}
  out-thompson: {<<: *out, select: thompson}
  out-ucb: {<<: *out, select: ucb}
  out-top1: {<<: *out, select: top1}
  out-merged: &merged {only: *unseen, merge: exact, versus: out-merged}
  out-merged-thompson: {<<: *merged, select: thompson}

  in: &in {only: &seen '^((\d|10)\b ?){4}$', versus: in}
  in-thompson: {<<: *in, select: thompson}
  in-ucb: {<<: *in, select: ucb}
  in-top1: {<<: *in, select: top1}

  rtn: &rtn {only: *seen, verifier: rtn, versus: rtn}
  rtn-thompson: {<<: *rtn, select: thompson}
  rtn-ucb: {<<: *rtn, select: ucb}
  rtn-top1: {<<: *rtn, select: top1}

  out-1: &out-1 {only: *unseen, beam: 1, root_width: 4, versus: out-1}
  out-1-thompson: {<<: *out-1, select: thompson}
  out-2: &out-2 {only: *unseen, beam: 2, root_width: 8, versus: out-2}
  out-2-thompson: {<<: *out-2, select: thompson}
  out-32: &out-32 {only: *unseen, beam: 32, root_width: 128, versus: out-32}
  out-32-thompson: {<<: *out-32, select: thompson}

recommended: out-thompson
