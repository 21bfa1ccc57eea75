# cdcls search unlabelled --out runs/unlabelled --set targets.mine=PATH
#
# For few-shot episodes of your own images, when you have more images than labels. It needs no source.
# The unlabelled images are the selection half of PATH, or those of --set targets.mine.unlabelled=FOLDER.
# It needs 20 images a class; with fewer than five classes, add --set evaluation.way=N.
# It trains on views of 64 px, and scores at 224 px. --set trial.backbone.image_size=64 is faster still.
description: The best model for your own images, with the help of unlabelled ones.

targets:
  mine: ${CDCLS_DATA:-data}/mine

trial:
  unlabelled: {weight: 1, image_size: 64}
  train: {epochs: 6, schedule: cosine, warmup_epochs: 1}
evaluation: {queries: 5, episodes: 1000}

space:
  unlabelled.lr: {low: 2e-5, high: 1e-3, log: true}
tune:
  features.blocks: [last, spread]
  features.parts: [[cls], [cls, mean, std]]
  features.neighbours: [0, 10]
  adapt.method: [prototypes, ridge]
search:
  trials: 3
  first: [{unlabelled.lr: 1e-4}, {unlabelled.lr: 3e-4}, {unlabelled.lr: 3e-5}]
  start: uniform
confirm: {finalists: 0}  # it looks for a model. For a verdict on the settings, set 1
