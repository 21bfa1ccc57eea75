# The `best` search of docs/results.md, which also has its outcome and its cost.
extends: best
source: ${CDCLS_SAMPLES}/caltech/train
targets:
  EuroSAT: ${CDCLS_SAMPLES}/EuroSAT
  CropDiseases: ${CDCLS_SAMPLES}/CropDiseases
  skin: ${CDCLS_SAMPLES}/skin28
trial:
  backbone: {name: facebook/dinov2-small, image_size: 42}
  train: {epochs: 2, batch_size: 32}
evaluation: {episodes: 500}
search: {trials: 12}
confirm: {finalists: 1, max_seeds: 3}
