# The `wide` search of docs/results.md, which also has its outcome and its cost.
extends: wide
source: ${CDCLS_SAMPLES}/caltech/train
targets:
  EuroSAT: ${CDCLS_SAMPLES}/EuroSAT
  CropDiseases: ${CDCLS_SAMPLES}/CropDiseases
  skin: ${CDCLS_SAMPLES}/skin28
trial:
  backbone: {name: facebook/dinov2-small, image_size: 42}
  train: {epochs: 2}
search: {trials: 20}
