# cdcls search demo --out runs/demo
#
# Four to seven minutes on two cores. It downloads only the backbone: the images come from installed packages.
description: Printed letters to handwritten digits. It shows the workflow, not the method's merit.

source: builtin:letters
targets:
  digits: builtin:digits

trial:
  backbone: {name: facebook/dinov2-small, image_size: 56}
  train: {epochs: 3, batch_size: 64, backbone_lr_scale: 0.01}
evaluation: {episodes: 500}

space:
  domains.orth_weight: {low: 0.1, high: 1000, log: true}
  domains.count: [1, 2, 4, 8, classes]
  domains.lr_scale: {low: 1e-6, high: 1, log: true}
  cls.block: [1, 2, 4]
tune:
  features.blocks: [last, last4, spread, all]
  features.parts: [[cls], [cls, mean], [cls, mean, std]]
  adapt.method: [prototypes, ridge]
  adapt.penalty: [0.1, 1]
search: {trials: 8}
confirm: {finalists: 1, seeds: 2, max_seeds: 4}
keep: best
