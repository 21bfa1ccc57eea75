# cdcls ablate components --out runs/components [--from SEARCH]
#
# Table 5 of the paper. The last six arms each change one thing of CD-CLS, and are compared with it.
description: What each part of CD-CLS contributes.
extends: paper
evaluation: {shots: [5]}
seeds: 3

arms:
  baseline: {cls.init: pretrained, cls.train: true, domains.count: 0}
  no orthogonality: {domains.orth_weight: 0}
  paper: {}
  pretrained CLS: {cls.init: pretrained, against: paper}
  trained CLS: {cls.train: true, against: paper}
  no domains: {domains.count: 0, against: paper}
  untrained tokens: {domains.train: false, against: paper}
  random assignment: {domains.assign: random, against: paper}
  prompt: {domains.combine: prompt, against: paper}

published:
  baseline: {5: 63.89}
  no orthogonality: {5: 65.66}
  paper: {5: 66.10}
  pretrained CLS: {5: 64.46}
  trained CLS: {5: 64.83}
  no domains: {5: 64.50}
  untrained tokens: {5: 65.37}
  random assignment: {5: 64.38}
  prompt: {5: 64.50}
