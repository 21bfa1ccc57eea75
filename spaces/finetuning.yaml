# cdcls ablate finetuning --out runs/finetuning [--from SEARCH]
#
# Table 6 of the paper. The three arms share one training per seed.
description: What finetuning should do to the CLS token.
extends: paper
evaluation: {shots: [1]}
seeds: 3

arms:
  train: {adapt.method: finetune, adapt.cls: train}
  fix: {adapt.method: finetune, adapt.cls: fix}
  decouple: {adapt.method: finetune, adapt.cls: decouple}

published:
  train: {1: 54.62}
  fix: {1: 54.24}
  decouple: {1: 51.77}
