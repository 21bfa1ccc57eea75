"""The plain search: Ray Tune with OptunaSearch, every trial to its end, and a full evaluation after each epoch.

It takes its study, precision, splits, episodes and clusters from the folder of a finished cdcls search, at no cost.

python -m benchmarks.speed.plain_search FOLDER RESULT.json
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from safetensors.numpy import load_file
from torch import get_num_threads  # with `torch` itself in sight, Ray cannot pickle `objective`

from benchmarks.speed import plain
from cdcls import hardware
from cdcls.data import open_dataset
from cdcls.fewshot import split_target
from cdcls.methods.cd_cls import cluster_classes
from cdcls.model import Backbone
from search.record import Record
from search.record.folder import backbone_path
from search.runner.local import local_ray, local_resources
from search.runner.resources import choose_share, slots
from search.study import Range


def objective(params, record, source, pools, classifier):
    from ray import tune

    study, device = record.manifest.study, hardware.pick_device()
    settings, classes = study.trial.replace(params), len(source.classes)
    count, size = params["domains.count"], settings.backbone.image_size
    token_of_class = list(range(classes)) if count == "classes" else cluster_classes(classifier, count)
    vit = Backbone.open(backbone_path(record.folder, record.manifest.backbone(settings))).build(size)
    model = plain.Model(vit, settings, token_of_class).to(device)
    optimizer, workers = plain.optimizer_for(model, settings), 0 if device.type == "cpu" else get_num_threads()
    batches = plain.training_loader(source.paths, source.labels, size, settings.train.batch_size, workers)
    loaders = {
        pool: plain.evaluation_loader([pool.dataset.paths[row] for row in pool.rows], pool.labels, size, workers)
        for pool in pools
    }
    for _ in range(settings.train.epochs):
        plain.train_epoch(model, optimizer, batches, device, settings.train.precision)
        features = {
            pool: plain.embed(model, loader, device, settings.train.precision) for pool, loader in loaders.items()
        }
        cells = [(pool, shot) for pool in pools for shot in study.evaluation.shots]
        scores = [plain.accuracy(features[pool], pool.episodes(study.evaluation, shot)) for pool, shot in cells]
        tune.report({"score": fmean(scores)})


def search(record):
    from ray import tune
    from ray.tune.search.optuna import OptunaSearch

    def distribution(axis):
        if not isinstance(axis, Range):
            return tune.choice(axis)
        return tune.loguniform(axis.low, axis.high) if axis.log else tune.randint(axis.low, axis.high + 1)

    study = record.manifest.study
    share, source = choose_share(study.resources, [local_resources()]), open_dataset(study.source, as_source=True)
    pools = [
        split_target(open_dataset(spec), spec.role, study.evaluation).pools["select"] for spec in study.targets.values()
    ]
    classifier = load_file(record.weights_of(record.trials[0]))["classifier"]
    trainable = tune.with_parameters(objective, record=record, source=source, pools=pools, classifier=classifier)
    with tempfile.TemporaryDirectory() as scratch:
        results = tune.Tuner(
            tune.with_resources(trainable, {"cpu": share.cpus, "gpu": share.gpus}),
            param_space={name: distribution(axis) for name, axis in study.space.items()},
            tune_config=tune.TuneConfig(
                metric="score",
                mode="max",
                search_alg=OptunaSearch(seed=study.search.seed),
                num_samples=study.search.trials,
                max_concurrent_trials=study.resources.max_concurrent or slots(local_resources(), share),
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()
    assert not results.errors, results.errors[0]
    return [{"params": result.config, "score": result.metrics["score"]} for result in results]


if __name__ == "__main__":
    with local_ray(local_resources()):
        trials = search(Record.open(Path(sys.argv[1]).absolute()))
    Path(sys.argv[2]).write_text(json.dumps(trials))
