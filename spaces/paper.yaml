# cdcls search paper --out runs/paper
#
# The paper's recipe at full size, which needs GPUs: --dry-run gives the cost on yours. The paper reports a
# mean accuracy of 53.68 (1-shot) and 66.10 (5-shot) for the settings of the `paper` control. It picks the
# best epoch on the test images and we do not, so expect less. As in the paper, a patient or a lesion can be in
# both the support and the queries of an episode. A study that extends this one with its own targets keeps them apart.
description: The four axes of CD-CLS on the paper's benchmark.

source: ${CDCLS_DATA:-data}/miniImagenet
targets:
  CropDiseases: ${CDCLS_DATA:-data}/CropDiseases
  EuroSAT: ${CDCLS_DATA:-data}/EuroSAT
  ISIC: ${CDCLS_DATA:-data}/ISIC
  ChestX: ${CDCLS_DATA:-data}/ChestX

trial:
  backbone: {name: vit_small_patch16_224.dino, image_size: 224}
  train: {epochs: 100}
evaluation: {way: 5, shots: [1, 5], queries: 15, episodes: 2000, seed: 0, disjoint_groups: false}

space:
  domains.orth_weight: {low: 0.1, high: 1000, log: true}
  domains.count: [1, 2, 4, 8, 16, 32, classes]
  domains.lr_scale: {low: 1e-6, high: 1, log: true}
  cls.block: {low: 1, high: 12}
search: {trials: 50, sampler: tpe, early_stopping: asha, seed: 0}
confirm: {finalists: 2, seeds: 3, max_seeds: 9}
max_seeds: 9  # for the ablations that extend this study
