# cdcls data fetch caltech101 eurosat
# cdcls ablate overnight --out runs/overnight
#
# The paper's main comparison at its own image size, but with a hundredth of its steps and another source, so that a CPU
# can run it. --dry-run gives the time on yours. On EuroSAT at 5 shots, the paper has 88.62 for the baseline, 89.54
# without domains, and 91.04 for CD-CLS.
description: CD-CLS against the baseline in one night on a CPU, with data from `cdcls data fetch`.

source: ${CDCLS_DATA:-data}/Caltech101
targets:
  EuroSAT: {path: "${CDCLS_DATA:-data}/EuroSAT", role: test}

trial:
  backbone: {name: vit_small_patch16_224.dino, image_size: 224}
  train: {epochs: 1, batch_size: 32, lr: 0.003, backbone_lr_scale: 0.001}
  domains: {lr_scale: 0.333}
seeds: 3

arms:
  baseline: &baseline {cls.init: pretrained, cls.train: true, domains.count: 0}
  CD-CLS: {}
  no domains: {domains.count: 0, against: CD-CLS}
  untrained: {<<: *baseline, train.epochs: 0}
