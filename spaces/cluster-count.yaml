# cdcls ablate cluster-count --out runs/cluster-count [--from SEARCH]
#
# Figure 5c of the paper, which finds one domain per class best. Each seed also trains a baseline, whose
# classifier is clustered. Counts above the source's classes are dropped.
description: How many pseudo-domains to use.
extends: paper
seeds: 3

arms:
  one per class: {domains.count: classes}
  1 domain: {domains.count: 1}
  2 domains: {domains.count: 2}
  4 domains: {domains.count: 4}
  8 domains: {domains.count: 8}
  16 domains: {domains.count: 16}
  32 domains: {domains.count: 32}

published:  # the other counts are only plotted
  one per class: {1: 53.68, 5: 66.10}
