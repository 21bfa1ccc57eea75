# The paper's Table 5, under the short recipe.
extends: samples.yaml
evaluation: {shots: [5]}
seeds: 3

arms:
  baseline: &baseline {cls.init: pretrained, cls.train: true, domains.count: 0}
  CD-CLS: {}
  no domains: {domains.count: 0, against: CD-CLS}
  untrained: {<<: *baseline, train.epochs: 0}
