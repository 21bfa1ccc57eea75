# cdcls ablate protonet --out runs/protonet [--from SEARCH]
#
# Table 8 of the paper. Under protonet the backbone is all that the baseline trains.
description: CD-CLS against the baseline with episodic source training.
extends: paper
evaluation: {shots: [5]}
seeds: 3

arms:
  baseline: {train.objective: protonet, cls.init: pretrained, cls.train: true, domains.count: 0}
  paper: {train.objective: protonet}

published:
  baseline: {5: 63.09}
  paper: {5: 65.07}
