# cdcls search examples/patch_dropout.yaml --out runs/patch-dropout
description: The demo's data, with a method of our own.
extends: demo

trial:
  methods:
    dropout: {class: "patch_dropout:PatchDropout", options: {share: 0.25}}

space:
  methods.dropout.options.share: {low: 0.1, high: 0.8}
