# cdcls ablate benchmark --out runs/benchmark [--from SEARCH]
#
# Tables 3 and 4 of the paper. The three arms share one training per seed. The paper does not define its
# finetuning or its transductive step, so those are ours.
description: CD-CLS with prototypes, finetuning and transduction.
extends: paper
seeds: 3

arms:
  prototypes: {adapt.method: prototypes}
  finetune: {adapt.method: finetune, adapt.cls: train}
  transductive: {adapt.method: transductive, adapt.cls: train}

published:
  prototypes: {1: 53.68, 5: 66.10}
  finetune: {1: 54.62, 5: 67.54}
  transductive: {1: 56.72, 5: 68.05}
