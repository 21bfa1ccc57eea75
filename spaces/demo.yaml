# cdcls search demo --out runs/demo
#
# It downloads only the backbone: the images come from installed packages. The task was chosen because training on
# its source helps on its target, so that the settings matter. The images are tiny, so that it takes minutes.
description: From printed letters to handwritten digits, both of 8 × 8 pixels, on the paper's backbone.

source: builtin:coarse-letters
targets:
  digits: builtin:digits

trial:
  backbone: {name: vit_small_patch16_224.dino, image_size: 32}
  train: {epochs: 3, batch_size: 64, backbone_lr_scale: 0.01}
evaluation: {episodes: 500}

# The paper's token rate of 0.01 suits its 30,000 steps. In the few steps here, the tokens move only from about 0.1 on.
space:
  domains.orth_weight: {low: 0.01, high: 100, log: true}
  domains.count: [1, 2, 4, 8, classes]
  domains.lr_scale: {low: 0.1, high: 100, log: true}
  cls.block: [1, 2, 4]
search: {trials: 10}
confirm: {finalists: 1, seeds: 3}
keep: best
