"""The GPU's code path, with the CPU as the reference. Without a real GPU, most of it runs on a simulated one."""

import csv
import gc
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
import pytest
import torch

import cdcls
from cdcls import hardware
from cdcls.data import DataSpec, open_dataset
from cdcls.errors import WrongReturnError
from cdcls.fewshot import Evaluator, Pool
from cdcls.model import load_model
from cdcls.settings import AdaptSettings, EvaluationSettings
from cdcls.training import Source, Trainer, cuda_graph
from tests.simulated_gpu import simulated_gpus
from tests.toys import (
    PROBE,
    PROTONET,
    TRAINING,
    TUNE,
    cli,
    launch_here,
    needs_cuda,
    run_here,
    write_backbone,
    write_study,
)

RANDOM = {"domains.assign": "random", "cls.redraw": True}
GATES = {"attention.drop": 0.5, "attention.redraw": "step"}
GAIN = {"train.parameters": "norms", "methods.gain.class": "tests.terms:Gain"}
EXAMPLES = {"methods.mixup.class": "examples.mixup:Mixup", "methods.distil.class": "examples.distillation:Distillation"}
TRAININGS = [
    {},
    PROTONET,
    {"train.styles": "targets"},
    {"train.precision": "auto"},
    {"train.augment": "exact"},
    {"cls.block": 2, "cls.train": True, "domains.combine": "prompt"},
    {"train.parameters": "lora"},
    {"unlabelled.weight": 1, "unlabelled.batch_size": 8},
    GAIN,
    EXAMPLES,
]


@pytest.fixture(autouse=True)
def gpus():
    with nullcontext() if torch.cuda.is_available() else simulated_gpus():
        yield


@pytest.fixture(params=["cuda", "mps"])
def device(request, gpus):
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"needs a {request.param} device")
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("change", TRAININGS, ids=str)
def test_it_trains_and_resumes_like_the_cpu(trainer, tmp_path, device, change):
    ours, reference = trainer(change, device=device), trainer(change)
    assert ours.run_epoch()["total"] == pytest.approx(reference.run_epoch()["total"], rel=0.02)
    ours.save_weights(tmp_path / "weights")
    ours.save_optimizer(tmp_path / "optimizer")
    expected = ours.run_epoch()["total"]
    for place in (device, "cpu"):
        resumed = trainer(change, device=place)
        resumed.resume(1, tmp_path / "weights", tmp_path / "optimizer")
        assert resumed.run_epoch()["total"] == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("change", [*TRAININGS, RANDOM, GATES, {"registers.replace": 0.5}], ids=str)
def test_no_step_waits_for_the_gpu(trainer, change):
    ours = trainer(change, device="cuda")
    ours.run_epoch()
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [ours.step(batch)["total"] for batch in ours.batches.epoch(2)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(losses) > 1 and all(map(torch.isfinite, losses))


def gradients_of_two_epochs(trainer):
    gradients = []
    for epoch in (1, 2):
        torch.manual_seed(epoch)
        np.random.seed(epoch)
        for batch in trainer.batches.epoch(epoch):
            loss = trainer.step(batch)["total"]
            found = [each.grad.flatten() for each in trainer.state().values() if each.grad is not None]
            gradients.append(torch.cat([loss[None], *found]))
    return torch.stack(gradients)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [*TRAININGS, RANDOM, GATES, {"domains.count": 0, "train.backbone_lr_scale": 0}], ids=str
)
def test_a_replayed_step_gives_the_plain_ones_gradients(trainer, monkeypatch, change):
    change = change | {"train.batch_size": 20}  # an epoch's last batch is smaller, and so is not replayed
    ours = trainer(change, device="cuda")
    monkeypatch.setenv("CDCLS_CUDA_GRAPHS", "0")
    plain = trainer(change, device="cuda")
    torch.testing.assert_close(gradients_of_two_epochs(ours), gradients_of_two_epochs(plain), rtol=1e-3, atol=1e-3)
    assert ours.graph_step.graph and not plain.graph_step


@needs_cuda
@pytest.mark.parametrize("broken", [False, True], ids=["compiles", "cannot compile"])
def test_a_long_training_is_compiled_if_it_can_be(trainer, monkeypatch, caplog, broken):
    def no_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    if broken:
        torch.compiler.reset()
        monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", no_compiler)
    monkeypatch.setattr(cuda_graph.log, "handlers", [caplog.handler])
    ours, plain = trainer({"train.epochs": 1000}, device="cuda"), trainer(device="cuda")
    torch.testing.assert_close(gradients_of_two_epochs(ours), gradients_of_two_epochs(plain), rtol=1e-3, atol=1e-3)
    assert ours.graph_step.graph and not plain.graph_step.compiles
    assert ours.graph_step.compiles != broken and ("goes on more slowly without it" in caplog.text) == broken


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"domains.count": 0}, {"cls.block": 2}, GATES, {"registers.count": 2}, PROBE], ids=str
)
def test_each_method_has_its_eager_gradients_in_a_long_training(trainer, monkeypatch, change):
    """There it is replayed and compiled, as far as it allows."""
    change = change | {"train.epochs": 1000}
    ours = gradients_of_two_epochs(trainer(change, device="cuda"))
    monkeypatch.setenv("CDCLS_CUDA_GRAPHS", "0")
    torch.testing.assert_close(ours, gradients_of_two_epochs(trainer(change, device="cuda")), rtol=1e-3, atol=1e-3)


def test_a_tensor_on_the_wrong_device_is_found(trainer):
    ours = trainer(device="cuda")
    ours.model.mean = ours.model.mean.cpu()
    with pytest.raises(RuntimeError, match="same device"):
        ours.run_epoch()


def test_a_replayed_method_sees_each_epoch_and_counts_each_step_once(trainer):
    ours = trainer({"methods.clock.class": "tests.terms:Clock"}, device="cuda")
    assert [ours.run_epoch()["methods/clock"] for _ in range(3)] == pytest.approx([1, 2, 3])
    assert ours.graph_step.graph
    assert ours.state()["methods.clock.steps"].item() == 3 * len(ours.batches)


def test_a_method_that_is_not_as_replayable_as_it_says_trains_without_a_graph(trainer, monkeypatch, caplog):
    monkeypatch.setattr(cuda_graph.log, "handlers", [caplog.handler])
    change = {"methods.branching.class": "tests.terms:Branching"}
    ours = trainer(change, device="cuda")
    assert ours.run_epoch() == pytest.approx(trainer(change).run_epoch(), rel=0.02)
    assert ours.graph_step.graph is None and "methods.branching says that it is replayable" in caplog.text


def test_a_graph_on_the_second_gpu_follows_the_batches(trainer):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    ours = trainer(device="cuda:1")
    expected = gradients_of_two_epochs(trainer(device="cuda:0")).cpu()
    torch.testing.assert_close(gradients_of_two_epochs(ours).cpu(), expected, rtol=1e-3, atol=1e-3)
    assert ours.graph_step.graph


@pytest.mark.slow
def test_a_whole_study_with_rungs_and_tuning_runs_on_it(toys, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "pick_device", lambda name=None: torch.device("cuda"))
    changes = {"search.trials": 1, "trial.train.epochs": 2, "trial.train.parameters": "lora"}
    study = write_study(tmp_path / "study.yaml", toys, changes, space={"cls.block": [2]}, tune=TUNE)
    record = run_here(study, tmp_path / "out")
    assert {trial.state for trial in record.trials} == {"complete"}
    assert record.manifest.launches[-1].hardware == [torch.cuda.get_device_name()]


@pytest.mark.slow
@pytest.mark.parametrize("short", ["mem_get_info", "get_per_process_memory_fraction"], ids=["card", "share"])
def test_a_gpu_with_little_to_spare_says_that_it_records_no_graph_and_still_compiles(
    trainer, monkeypatch, caplog, short
):
    long, compiled = {"train.epochs": 1000}, []
    expected = gradients_of_two_epochs(trainer(long, device="cuda"))
    monkeypatch.setattr(torch.cuda, short, lambda: (2**20, 2**40) if short == "mem_get_info" else 1e-4)
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled.append(1) or function)
    monkeypatch.setattr(cuda_graph.log, "handlers", [caplog.handler])
    ours = trainer(long, device="cuda")
    torch.testing.assert_close(gradients_of_two_epochs(ours), expected, rtol=1e-3, atol=1e-3)
    assert ours.graph_step.graph is None and "no room for a CUDA graph" in caplog.text
    assert len(compiled) > 2 * len(ours.batches)


def test_an_images_hook_learns_whatever_it_declares(trainer):
    change = {"methods.gain.class": "tests.terms:Brightness"}
    whole, chunked, graphed = trainer(change), trainer(change), trainer(change, device="cuda")
    chunked.chunk_size = 5
    for each in (whole, chunked, graphed):
        each.run_epoch()
    gains = [each.state()["methods.gain.gain"].item() for each in (whole, chunked, graphed)]
    assert gains[0] != 1 and gains == pytest.approx(3 * gains[:1], abs=1e-4)


def test_a_replayable_hook_that_returns_nan_is_named(trainer):
    with pytest.raises((FloatingPointError, WrongReturnError), match=r"methods\.nan: tokens"):
        trainer({"methods.nan.class": "tests.terms:ReplayableNan"}, device="cuda").run_epoch()


def test_a_worker_keeps_to_its_share_and_ends_after_a_broken_recording(toys, tmp_path, monkeypatch):
    def broken(*arguments, **options):
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    monkeypatch.setattr(cuda_graph.CudaGraphStep, "has_broken_a_recording", False)
    coordinator, worker = launch_here(write_study(tmp_path / "study.yaml", toys), tmp_path / "out")
    job = coordinator.next_job().model_copy(update={"gpu": 0.5})
    try:
        assert next(worker.run(job)).peak_memory == torch.cuda.max_memory_reserved()
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.45)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    job.gpu = 1
    monkeypatch.setattr(torch.cuda, "graph", contextmanager(lambda *arguments, **options: iter(broken, None)))
    with suppress(OSError):
        next(worker.run(job))
    with pytest.raises(OSError, match="has to end"):
        next(worker.run(job))


@needs_cuda
@pytest.mark.parametrize("change", [{}, PROTONET | {"train.way": 6, "train.queries": 6}], ids=str)
def test_a_gpu_that_really_runs_out_of_memory_gives_the_same_gradients(toys, tmp_path, change):
    backbone = load_model(write_backbone(tmp_path / "wide", img_size=128, embed_dim=128)).backbone
    settings = TRAINING.replace({"backbone.image_size": 128, "train.batch_size": 48} | change)
    source = Source(open_dataset(DataSpec(path=str(toys.source))))

    def first_step():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        ours = Trainer(backbone, settings, source, torch.device("cuda"))
        ours.step(next(ours.batches.epoch(1)))
        return ours.chunk_size, ours.model.vit.blocks[0].mlp.fc1.weight.grad.cpu()

    _, whole = first_step()
    needed = torch.cuda.max_memory_reserved() / torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(0.6 * needed)
    try:
        chunk_size, chunked = first_step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert chunk_size < 48
    assert (whole - chunked).norm() < 1e-3 * whole.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    "adapt",
    [{}, {"method": "transductive"}, *({"method": "finetune", "cls": cls} for cls in ("fix", "train", "decouple"))],
    ids=str,
)
def test_it_evaluates_and_predicts_like_the_cpu(toys, near, device, adapt):
    pool, evaluation = Pool(near, np.arange(len(near))), EvaluationSettings(shots=2, queries=5, episodes=20)

    def answers(place):
        encoder = cdcls.load(toys.backbone, device=place)
        classifier = cdcls.FewShotClassifier(encoder, **adapt).fit(near.paths[::3], near.labels[::3])
        outcomes = Evaluator(encoder).outcomes(pool, evaluation, AdaptSettings(**adapt))[2]
        return outcomes, classifier.predict_proba(near.paths)

    (outcomes, probabilities), (expected_outcomes, expected_probabilities) = answers(device), answers("cpu")
    assert (outcomes == expected_outcomes).mean() > 0.99
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=0.02)


@needs_cuda
def test_it_analyses_like_the_cpu(toys, searched, tmp_path, device):
    cli("export", searched.folder, "--trial", 1, "--out", tmp_path / "model")

    def numbers(place):
        data = ["--source", toys.source, "--data", toys.near]
        cli("analyze", tmp_path / "model", *data, "--out", tmp_path / place, "--device", place)
        columns = {"similarity": "cka", "maps": "cosine", "frequency": "mean_cosine"}
        return [
            float(row[column])
            for name, column in columns.items()
            for row in csv.DictReader((tmp_path / place / f"{name}.csv").read_text().splitlines())
        ]

    np.testing.assert_allclose(numbers(device), numbers("cpu"), atol=0.01)
