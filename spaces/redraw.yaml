# cdcls ablate redraw --out runs/redraw [--from SEARCH]
#
# Table 9 of the paper, both arms without the λ loss.
description: One frozen random CLS token against a new one at every step.
extends: paper
evaluation: {shots: [5]}
seeds: 3

arms:
  frozen: {domains.orth_weight: 0}
  redrawn: {domains.orth_weight: 0, cls.redraw: true}

published:
  frozen: {5: 65.66}
  redrawn: {5: 65.31}
