# cdcls search wide --out runs/wide
#
# For backbones other than DINO's, where a random CLS token can cost more than training wins back.
description: The four axes, and also the CLS token's start, the backbone's rate and feature centring.
extends: paper
evaluation: {disjoint_groups: true}

space:
  domains.orth_weight: {low: 0.1, high: 1000, log: true}
  domains.count: [1, 2, 4, 8, 16, 32, classes]
  domains.lr_scale: {low: 1e-6, high: 1, log: true}
  cls.block: {low: 1, high: 2}
  cls.init: [random, pretrained]
  cls.init_std: [0, 0.002, 0.02]
  train.backbone_lr_scale: {low: 1e-5, high: 1e-2, log: true}
  adapt.normalize: [none, center]
search: {trials: 100}
