# CD-CLS against the baseline at the paper's own image size, under the short recipe.
extends: samples.yaml
trial:
  backbone: {image_size: 224}
seeds: 3

arms:
  baseline: &baseline {cls.init: pretrained, cls.train: true, domains.count: 0}
  CD-CLS: {}
  untrained: {<<: *baseline, train.epochs: 0}
