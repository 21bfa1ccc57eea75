# cdcls ablate backbones --out runs/backbones [--from SEARCH]
#
# Table 7 of the paper. iBOT's ViT-S/16 has no timm name: download its checkpoint and set CDCLS_IBOT.
# CDCLS_VIT_B replaces DINO's ViT-B/16 by another name or a local file.
description: CD-CLS against the baseline on iBOT ViT-S and DINO ViT-B.
extends: paper
evaluation: {shots: [1]}
seeds: 3

arms:
  iBOT baseline:
    <<: &ibot
      backbone.name: vit_small_patch16_224.dino  # the architecture
      backbone.weights: ${CDCLS_IBOT:-weights/ibot_vits16.pth}
    cls.init: pretrained
    cls.train: true
    domains.count: 0
  iBOT paper: *ibot
  ViT-B baseline:
    <<: &base
      backbone.name: ${CDCLS_VIT_B:-vit_base_patch16_224.dino}
      backbone.weights: null
    cls.init: pretrained
    cls.train: true
    domains.count: 0
  ViT-B paper: {<<: *base, against: ViT-B baseline}

published:
  iBOT baseline: {1: 51.97}
  iBOT paper: {1: 52.14}
  ViT-B baseline: {1: 52.95}
  ViT-B paper: {1: 53.65}
