# Under which short recipe does the baseline do no harm? The recipe is chosen by the selection scores.
extends: samples.yaml
trial:
  cls: {init: pretrained, train: true}
  domains: {count: 0}
seeds: 1

arms:
  untrained: {train.epochs: 0}
  1e-5 in batches of 32: {train.backbone_lr_scale: 0.00333, train.batch_size: 32}
  1e-5 in batches of 128: {train.backbone_lr_scale: 0.00333, train.batch_size: 128}
  3e-6 in batches of 32: {train.backbone_lr_scale: 0.001, train.batch_size: 32}
  3e-6 in batches of 128: {train.backbone_lr_scale: 0.001, train.batch_size: 128}
  3e-7 in batches of 128: {train.backbone_lr_scale: 0.0001, train.batch_size: 128}
