# The pretrained against a random CLS token, without training. docs/results.md has the outcome.
source: builtin:letters
targets:
  digits: builtin:digits
trial:
  backbone: {name: facebook/dinov2-small, image_size: 56}
  train.epochs: 0
  domains.count: 0
seeds: 3
max_seeds: 9
arms:
  pretrained: {cls.init: pretrained}
  random: {cls.init: random}
