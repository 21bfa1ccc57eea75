# cdcls ablate examples/parameters.yaml --out runs/parameters
description: Training all weights, only the norms and biases, or LoRA, on the demo's data.
extends: demo

trial:
  cls: {init: pretrained, train: true}
  domains.count: 0
seeds: 3

arms:  # the few parameters of the last two learn at 0.001, and all weights at a hundredth of that
  untrained: {train.epochs: 0}
  all: {train.parameters: all}
  norms: {train.parameters: norms, train.backbone_lr_scale: 1}
  lora: {train.parameters: lora, train.backbone_lr_scale: 1}
