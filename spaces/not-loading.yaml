# cdcls ablate not-loading --out runs/not-loading [--from SEARCH]
#
# Table 1 of the paper. Two trainings per seed serve all seven arms.
description: What replacing the trained CLS token by a random one does.
extends: paper
evaluation: {shots: [1]}
seeds: 3

arms:
  baseline: &baseline {cls.init: pretrained, cls.train: true, domains.count: 0}
  frozen random CLS: {domains.count: 0}
  not loaded: {<<: *baseline, cls.at_test: random}
  head: &head {<<: *baseline, adapt.method: finetune, adapt.cls: fix}
  head not loaded: {<<: *head, cls.at_test: random, against: head}
  head and CLS: &both {<<: *baseline, adapt.method: finetune, adapt.cls: train}
  head and CLS not loaded: {<<: *both, cls.at_test: random, against: head and CLS}

published:
  baseline: {1: 52.22}
  frozen random CLS: {1: 52.68}
  not loaded: {1: 52.81}
  head: {1: 53.22}
  head not loaded: {1: 53.42}
  head and CLS: {1: 53.33}
  head and CLS not loaded: {1: 53.60}
