# cdcls search best --out runs/best
#
# For the best model, by whatever means: CD-CLS's four axes, the token's start, the backbone's rate and the two
# successors, with features and head tuned for every training. The answer says how much each side gave.
description: The best model from CD-CLS, its successors and the backbone's rate, with features and head tuned.
extends: paper
evaluation: {disjoint_groups: true}

space:
  domains.orth_weight: {low: 0.1, high: 1000, log: true}
  domains.count: [0, 1, 2, 4, 8, 16, 32, classes]
  domains.lr_scale: {low: 1e-6, high: 1, log: true}
  cls.block: {low: 1, high: 2}
  cls.init: [random, pretrained]
  cls.init_std: [0, 0.002, 0.02]
  train.backbone_lr_scale: {low: 1e-5, high: 1e-2, log: true}
  attention.drop: [0, 0.4, 0.8]
  registers.count: [0, 16]
  registers.replace: [0, 0.3, 0.7]
tune:
  features.blocks: [last, last4, spread, all]
  features.parts: [[cls], [cls, mean, std]]
  features.neighbours: [0, 10]
  adapt.method: [prototypes, ridge]
  adapt.penalty: [0.1]
  adapt.standardize: [false, true]
search: {trials: 100}
