# cdcls search examples/centre_loss.yaml --out runs/centre-loss
description: The demo's data, with a loss term of our own.
extends: demo

trial:
  losses:
    centre: {function: "centre_loss:centre_loss", options: {margin: 0.0}}

space:
  losses.centre.weight: {low: 0.01, high: 10, log: true}
  losses.centre.options.margin: {low: 0, high: 0.5}
