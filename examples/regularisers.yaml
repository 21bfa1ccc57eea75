# cdcls ablate examples/regularisers.yaml --out runs/regularisers
description: Mixup and distillation, each beside CD-CLS, on the demo's data.
extends: demo

arms:
  CD-CLS: {}
  with mixup: {methods.mixup.class: "mixup:Mixup"}
  with distillation: {methods.distil.class: "distillation:Distillation"}
