# cdcls search examples/neighbours.yaml --out runs/neighbours
description: A head of our own against prototypes, on handwritten digits.

model: facebook/dinov2-small
targets:
  digits: builtin:digits
trial:
  backbone: {image_size: 56}
  adapt: {method: "neighbours:SoftNeighbours", options: {sharpness: 20.0}}

space:
  adapt.options.sharpness: {low: 1, high: 100, log: true}
search: {trials: 8}
confirm: {finalists: 0}
