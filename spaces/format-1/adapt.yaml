# cdcls search adapt --out runs/adapt --set targets.mine=PATH
#
# For a few hundred labelled images and a laptop. Nothing is trained on a source, and every image is embedded
# once. It needs 20 images a class; with fewer than five classes, add --set evaluation.way=N.
#
# Training the CLS token too runs the backbone at every step of every episode, so try it on a GPU:
#   --set 'space.adapt.cls=[fix, train]' --set 'space.adapt.cls_lr={low: 1e-5, high: 1e-2, log: true}'
description: The best way to adapt a ready model to your own images.

model: ${CDCLS_MODEL:-facebook/dinov2-small}
targets:
  mine: ${CDCLS_DATA:-data}/mine

trial:
  adapt: {cls: fix}
evaluation: {way: 5, shots: [5], queries: 5, episodes: 1000}

space:
  adapt.method: [prototypes, finetune, transductive]
  adapt.normalize: [none, center]
  adapt.steps: {low: 5, high: 200, log: true}
  adapt.lr: {low: 0.003, high: 1, log: true}
search: {trials: 20}
confirm: {finalists: 0}
resources: {max_concurrent: 1}  # one worker keeps the features for all trials
