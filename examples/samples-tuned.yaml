# Features and head on an untrained backbone. docs/figures.md has the outcome.
extends: best
model: facebook/dinov2-small
targets:
  EuroSAT: ${CDCLS_SAMPLES}/EuroSAT
  CropDiseases: ${CDCLS_SAMPLES}/CropDiseases
  skin: ${CDCLS_SAMPLES}/skin28
trial:
  backbone: {image_size: 112}
space: {}
search: {trials: 0}
confirm: {finalists: 0}
