# Does the source's size hold CD-CLS back? It takes the same 320 steps on all the images, and on a quarter of them.
#
# python -m benchmarks.samples SAMPLES thinned
# cdcls ablate benchmarks/findings/source_size.yaml --out runs/whole
# cdcls ablate benchmarks/findings/source_size.yaml --out runs/quarter --set source=thinned/caltech/train --set trial.train.epochs=16
# cdcls compare runs/quarter runs/whole
extends: samples.yaml
evaluation: {shots: [5]}
seeds: 3

arms:
  CD-CLS: {}
