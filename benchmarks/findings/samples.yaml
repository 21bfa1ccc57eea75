# The data and the short recipe that the other studies in this folder share.
#
# The paper takes 30,000 steps, with the backbone at 1e-7 and the domain tokens at 1e-5. This takes 320. The tokens' rate
# keeps the product of steps and rate. The backbone's is a third of that, at which the baseline does no harm at 96 px: recipe.yaml.
source: ${CDCLS_SAMPLES}/caltech/train
targets:
  EuroSAT: ${CDCLS_SAMPLES}/EuroSAT
  CropDiseases: ${CDCLS_SAMPLES}/CropDiseases
  skin28: ${CDCLS_SAMPLES}/skin28
evaluation: {disjoint_groups: false}  # as in the paper
trial:
  backbone: {name: vit_small_patch16_224.dino, image_size: 96}
  train: {epochs: 4, batch_size: 32, lr: 0.003, backbone_lr_scale: 0.001}
  domains: {lr_scale: 0.333}
