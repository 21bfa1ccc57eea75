# cdcls ablate styles --out runs/styles [--from SEARCH]
#
# Table 10 of the paper. The source gains a restyled copy per target, so an epoch costs five times as much.
# Styles come from selection images only.
description: Domain tokens by style or by class, on a source with real domains.
extends: paper
evaluation: {shots: [5]}
seeds: 3

arms:
  baseline: {train.styles: targets, cls.init: pretrained, cls.train: true, domains.count: 0}
  by style and class: {train.styles: targets, domains.assign: style_and_class}
  by class: {train.styles: targets}
  by style: {train.styles: targets, domains.assign: style}

published:
  baseline: {5: 64.77}
  by style and class: {5: 65.35}
  by class: {5: 65.10}
  by style: {5: 65.98}
