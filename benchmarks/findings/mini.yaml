# CD-CLS against the baseline at 224 px, from a sample of the paper's own source, with skin images at full size.
#
# The recipe is the short one of samples.yaml, in 400 steps. The analysis is the ablation's own: each arm against the
# baseline on the test images, as the mean over the three targets and both shots, and then on each target.
extends: samples.yaml
source: ${CDCLS_SAMPLES}/mini/train
targets:
  EuroSAT: ${CDCLS_SAMPLES}/EuroSAT
  CropDiseases: ${CDCLS_SAMPLES}/CropDiseases
  skin: ${CDCLS_SAMPLES}/skin
evaluation: {disjoint_groups: false}  # as in the paper
trial:
  backbone: {image_size: 224}
  train: {epochs: 2}
seeds: 3

arms:
  baseline: &baseline {cls.init: pretrained, cls.train: true, domains.count: 0}
  CD-CLS: {}
  untrained: {<<: *baseline, train.epochs: 0}
