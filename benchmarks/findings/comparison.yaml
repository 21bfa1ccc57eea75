# The paper's main comparison, at the smallest size at which a random CLS token still helps on one of the samples.
extends: samples.yaml
trial:
  backbone: {image_size: 160}
seeds: 3

arms:
  baseline: &baseline {cls.init: pretrained, cls.train: true, domains.count: 0}
  CD-CLS: {}
  no domains: {domains.count: 0, against: CD-CLS}
  untrained: {<<: *baseline, train.epochs: 0}
