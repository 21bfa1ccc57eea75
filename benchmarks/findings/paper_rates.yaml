# The same comparison with the paper's own rates and its 30,000 steps. By calculation, an H200 takes 20 minutes a seed.
# One seed gives the difference but no verdict: add --set seeds=3 for that.
extends: mini.yaml
source: {max_per_class: 100}
trial:
  train: {epochs: 600, batch_size: 128, lr: 1e-3, backbone_lr_scale: 1e-4}
  domains: {lr_scale: 0.01}
seeds: 1
