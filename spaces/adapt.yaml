# cdcls search adapt --out runs/adapt --set targets.mine=PATH
#
# For few-shot episodes of your own images. For one classifier of all their classes, use `cdcls fit` instead.
# Nothing is trained on a source: features and head are tuned, for each way of looking at an image.
# It needs 20 images a class; with fewer than five classes, add --set evaluation.way=N.
#
# Where images have no top or bottom, eight views may do better, at eight passes each:
#   --set 'space.features.views=[one, flip, dihedral]'
description: The best way to adapt a ready model to your own images.

model: ${CDCLS_MODEL:-facebook/dinov2-small}
targets:
  mine: ${CDCLS_DATA:-data}/mine

trial:
  adapt: {cls: fix, penalty: 0.1}
evaluation: {way: 5, shots: [5], queries: 5, episodes: 1000}

space:
  features.views: [one, flip]
  features.crop: [center, whole]
tune:
  features.blocks: [last, last4, spread, all]
  features.parts: [[cls], [cls, mean], [cls, mean, std]]
  adapt.method: [prototypes, ridge]
  adapt.normalize: [none, center]
  adapt.standardize: [false, true]
search: {trials: 20}
confirm: {finalists: 0}
