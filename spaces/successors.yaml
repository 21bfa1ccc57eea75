# cdcls ablate successors --out runs/successors [--from SEARCH]
#
# The two methods that followed CD-CLS, alone and with it. Each is compared with what it was added to. All arms have
# the study's rates and epochs; the successors' own papers train for 50 epochs (attention temperature), and the
# backbone at 1e-6 (random registers).
description: CD-CLS, attention temperature and random registers, alone and combined.
extends: paper
seeds: 3

arms:
  baseline: &baseline {cls.init: pretrained, cls.train: true, domains.count: 0}
  CD-CLS: {}
  attention temperature: {<<: *baseline, attention.drop: 0.8}
  random registers: {<<: *baseline, registers.count: 16, registers.replace: 0.7}
  CD-CLS with attention temperature: {attention.drop: 0.8, against: CD-CLS}
  CD-CLS with random registers: {registers.count: 16, registers.replace: 0.7, against: CD-CLS}

published:
  baseline: {1: 52.22, 5: 63.89}
  CD-CLS: {1: 53.68, 5: 66.10}
