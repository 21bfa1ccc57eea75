# The paper's four axes and the backbone's rate. Does any trained model beat the untrained one?
#
# The controls have the default ratios of the rates, so in so few steps their backbone and tokens hardly move. The first
# trial has the ratios of samples.yaml.
#
# search_curves.csv has every trial's scores. Those of epoch 1 are on 20 images a class.
description: CD-CLS's four axes and the backbone's rate, from Caltech-101 to satellite, leaf and skin images.
extends: samples.yaml
trial:
  backbone: {image_size: 64}
space:
  domains.orth_weight: {low: 0.1, high: 1000, log: true}
  domains.count: [1, 2, 4, 8, 16, 32, classes]
  domains.lr_scale: {low: 3e-5, high: 30, log: true}
  cls.block: {low: 1, high: 12}
  train.backbone_lr_scale: {low: 1e-4, high: 1e-1, log: true}
search:
  trials: 24
  rung_images: 20
  first: [{domains.lr_scale: 0.333, train.backbone_lr_scale: 0.001}]
confirm: {finalists: 1, seeds: 3}
