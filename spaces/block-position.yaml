# cdcls ablate block-position --out runs/block-position [--from SEARCH]
#
# Table 2 and Figure 5b of the paper, which finds a gain only at block 1. For each block: the baseline with
# its token moved there, the same with a random token at test, and CD-CLS there. 24 trainings per seed.
description: Where the CLS token joins, block by block.
extends: paper
seeds: 3

arms:
  kept 1: &baseline {cls.init: pretrained, cls.train: true, domains.count: 0}
  random 1: {<<: *baseline, cls.block: 1, cls.at_test: random, against: kept 1}
  CD-CLS 1: {cls.block: 1, against: kept 1}
  kept 2: {<<: *baseline, cls.block: 2}
  random 2: {<<: *baseline, cls.block: 2, cls.at_test: random, against: kept 2}
  CD-CLS 2: {cls.block: 2, against: kept 2}
  kept 3: {<<: *baseline, cls.block: 3}
  random 3: {<<: *baseline, cls.block: 3, cls.at_test: random, against: kept 3}
  CD-CLS 3: {cls.block: 3, against: kept 3}
  kept 4: {<<: *baseline, cls.block: 4}
  random 4: {<<: *baseline, cls.block: 4, cls.at_test: random, against: kept 4}
  CD-CLS 4: {cls.block: 4, against: kept 4}
  kept 5: {<<: *baseline, cls.block: 5}
  random 5: {<<: *baseline, cls.block: 5, cls.at_test: random, against: kept 5}
  CD-CLS 5: {cls.block: 5, against: kept 5}
  kept 6: {<<: *baseline, cls.block: 6}
  random 6: {<<: *baseline, cls.block: 6, cls.at_test: random, against: kept 6}
  CD-CLS 6: {cls.block: 6, against: kept 6}
  kept 7: {<<: *baseline, cls.block: 7}
  random 7: {<<: *baseline, cls.block: 7, cls.at_test: random, against: kept 7}
  CD-CLS 7: {cls.block: 7, against: kept 7}
  kept 8: {<<: *baseline, cls.block: 8}
  random 8: {<<: *baseline, cls.block: 8, cls.at_test: random, against: kept 8}
  CD-CLS 8: {cls.block: 8, against: kept 8}
  kept 9: {<<: *baseline, cls.block: 9}
  random 9: {<<: *baseline, cls.block: 9, cls.at_test: random, against: kept 9}
  CD-CLS 9: {cls.block: 9, against: kept 9}
  kept 10: {<<: *baseline, cls.block: 10}
  random 10: {<<: *baseline, cls.block: 10, cls.at_test: random, against: kept 10}
  CD-CLS 10: {cls.block: 10, against: kept 10}
  kept 11: {<<: *baseline, cls.block: 11}
  random 11: {<<: *baseline, cls.block: 11, cls.at_test: random, against: kept 11}
  CD-CLS 11: {cls.block: 11, against: kept 11}
  kept 12: {<<: *baseline, cls.block: 12}
  random 12: {<<: *baseline, cls.block: 12, cls.at_test: random, against: kept 12}
  CD-CLS 12: {cls.block: 12, against: kept 12}

published:  # block 1 is in Tables 1, 3, 4 and 5; the other blocks are only plotted
  kept 1: {1: 52.22, 5: 63.89}
  random 1: {1: 52.81}
  CD-CLS 1: {1: 53.68, 5: 66.10}
