# Does a choice of ours hold CD-CLS back: the token's start, or augmenting whole batches from cached squares?
extends: samples.yaml
evaluation: {shots: [5]}
seeds: 3

arms:
  CD-CLS: {}
  zero token: {cls.init_std: 0}
  exact augmentation: {train.augment: exact}
