# Does source training add to a tuned ViT-B? docs/results.md has the outcome.
extends: samples.yaml
trial:
  backbone: {name: google/vit-base-patch16-224, image_size: 48}
  train: {backbone_lr_scale: 0.01}
seeds: 1
arms:
  untrained: {cls.init: pretrained, domains.count: 0, train.epochs: 0}
  baseline: {cls.init: pretrained, cls.train: true, domains.count: 0}
  CD-CLS: {}
