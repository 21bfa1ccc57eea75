# cdcls data fetch caltech101 eurosat
# cdcls search quick --out runs/quick
#
# Real images at a small size. --dry-run gives the cost on your machine.
description: A short search from Caltech-101 to EuroSAT, both from `cdcls data fetch`.

source: ${CDCLS_DATA:-data}/Caltech101
targets:
  EuroSAT: ${CDCLS_DATA:-data}/EuroSAT

trial:
  backbone: {name: vit_small_patch16_224.dino, image_size: 64}
  train: {epochs: 3}

space:
  domains.orth_weight: {low: 0.1, high: 1000, log: true}
  domains.count: [1, 4, 16, classes]
  domains.lr_scale: {low: 1e-6, high: 1, log: true}
  cls.init: [random, pretrained]
  train.backbone_lr_scale: {low: 1e-4, high: 1e-2, log: true}
tune:
  features.blocks: [last, last4, spread, all]
  features.parts: [[cls], [cls, mean], [cls, mean, std]]
  features.neighbours: [0, 10]
  adapt.method: [prototypes, ridge]
  adapt.penalty: [0.1, 1]
search: {trials: 10}
confirm: {finalists: 1, seeds: 2, max_seeds: 6}
