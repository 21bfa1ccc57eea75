# CD-CLS against the baseline at 224 px, from a sample of the paper's own source, with skin images at full size.
#
# The recipe is the short one of samples.yaml in 200 steps of 16 images, with the same products of steps and rates. The analysis
# is the ablation's own: each arm against the baseline on the test images, over the three targets and both shots, and on each target.
extends: samples.yaml
source:
  path: ${CDCLS_SAMPLES}/mini/train
  max_per_class: 50
targets:
  EuroSAT: ${CDCLS_SAMPLES}/EuroSAT
  CropDiseases: ${CDCLS_SAMPLES}/CropDiseases
  skin: ${CDCLS_SAMPLES}/skin
trial:
  backbone: {image_size: 224}
  train: {epochs: 1, batch_size: 16, backbone_lr_scale: 0.0016}
  domains: {lr_scale: 0.533}
seeds: 3

arms:
  baseline: &baseline {cls.init: pretrained, cls.train: true, domains.count: 0}
  CD-CLS: {}
  untrained: {<<: *baseline, train.epochs: 0}
