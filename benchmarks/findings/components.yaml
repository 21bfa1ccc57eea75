# The paper's Table 5 and its two successors, under the short recipe. Three registers are to 36 patches as 16 are to 196.
extends: samples.yaml
evaluation: {shots: [5]}
seeds: 3

arms:
  baseline: &baseline {cls.init: pretrained, cls.train: true, domains.count: 0}
  CD-CLS: {}
  no domains: {domains.count: 0, against: CD-CLS}
  no orthogonality: {domains.orth_weight: 0, against: CD-CLS}
  pretrained CLS: {cls.init: pretrained, against: CD-CLS}
  trained CLS: {cls.train: true, against: CD-CLS}
  untrained tokens: {domains.train: false, against: CD-CLS}
  random assignment: {domains.assign: random, against: CD-CLS}
  prompt: {domains.combine: prompt, against: CD-CLS}
  attention temperature: {<<: *baseline, attention.drop: 0.8, attention.redraw: step}
  random registers: {<<: *baseline, registers.count: 3, registers.replace: 0.7}
  untrained: {<<: *baseline, train.epochs: 0}
