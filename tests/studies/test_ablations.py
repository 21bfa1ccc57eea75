from functools import partial

import numpy as np
import pytest
import torch

import search
from cdcls.adapt import make_head
from cdcls.model import load_model
from search.exporting import export_of
from search.kinds import kind_of
from search.launch import driver
from search.record import ranking
from search.report.page import write_report
from search.results import tables
from search.results.outcome import outcome_of
from search.study import load_study, shipped_studies
from search.tracking.content import result_tags, study_content
from search.winner_ablation import explaining_study
from tests.stand_in import scoring
from tests.toys import ROOT, cli, mlflow_runs, run_here, write_backbone, write_study


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_backbone(tmp_path_factory.mktemp("deep") / "vit", depth=12)


@pytest.fixture
def ablate(toys, tmp_path):
    """A shipped ablation on toy data, as `--from` gives it: arm → its first trial and its export."""
    small = write_study(tmp_path / "search.yaml", toys, {"evaluation.shots": [1]}, targets={"near": str(toys.near)})

    def run(name, *overrides, arms=None):
        toy = [
            "seeds=1",
            "max_seeds=null",
            "trial.train.epochs=1",
            "trial.adapt.steps=2",
            "trial.adapt.cls_lr=0.1",
            "trial.train.shot=2",
            "trial.train.queries=2",
            "evaluation.queries=1",
        ]
        study = load_study(name, [*toy, *overrides], load_study(str(small)))
        if arms:
            study = study.updated(arms={arm: study.arms[arm] for arm in arms}, published={})
        record = run_here(study, tmp_path / "out")
        trials = {arm: runs[0] for arm, runs in kind_of(record).candidates().items()}
        assert all(trial.state == "complete" and "test" in trial.results for trial in trials.values())
        assert len({trial.identity for trial in trials.values()}) == len(trials)
        assert len(search.status(record.folder)["comparisons"]) == 2 * (len(trials) - 1)
        published = tables.published(outcome_of(record))
        assert arms or published.rows
        return record, trials, {arm: export_of(record, trial) for arm, trial in trials.items()}

    return run


def token(export):
    return export.backbone.tensors["cls_token"].flatten()


def same_blocks(one, other):
    return torch.equal(*(export.backbone.tensors["blocks.0.mlp.fc1.weight"] for export in (one, other)))


def test_every_shipped_ablation_has_a_test_here():
    ablations = [name for name in shipped_studies() if load_study(name).arms]
    assert len(ablations) == 12 and all(f"test_{name.replace('-', '_')}" in globals() for name in ablations)


@pytest.mark.slow
def test_components(ablate, toys):
    from cdcls.model import load_model, random_tokens

    _, trials, exports = ablate("components")
    pretrained, drawn = token(load_model(toys.backbone)), random_tokens(1, 16, 0.02, 0, "cls")[0]
    assert torch.equal(token(exports["paper"]), drawn) and torch.equal(token(exports["pretrained CLS"]), pretrained)
    assert 0 < (token(exports["baseline"]) - pretrained).abs().max() < 0.01
    assert 0 < (token(exports["trained CLS"]) - drawn).abs().max() < 0.01
    assert [len(exports[arm].extras["domain_tokens"]) for arm in ("baseline", "no domains", "paper")] == [0, 0, 6]
    start = random_tokens(6, 16, 0.009, 0, "domains")
    assert torch.equal(exports["untrained tokens"].extras["domain_tokens"], start)
    assert not torch.equal(exports["paper"].extras["domain_tokens"], start)
    losses = trials["no orthogonality"].curve[0].losses
    assert losses["total"] == pytest.approx(losses["cross_entropy"])
    assert "token_of_class" not in exports["random assignment"].extras
    assert not any(same_blocks(exports["paper"], export) for arm, export in exports.items() if arm != "paper")


@pytest.mark.slow
def test_overnight(toys, tmp_path, monkeypatch):
    monkeypatch.setenv("CDCLS_DATA", str(tmp_path))
    assert "cdcls data fetch caltech101" in cli("ablate", "overnight", "--out", tmp_path / "out", status=2).err
    (tmp_path / "Caltech101").symlink_to(toys.source)
    (tmp_path / "EuroSAT").symlink_to(toys.near)
    toy = [f"trial.backbone.name={toys.backbone}", "trial.backbone.image_size=16"]
    record = run_here("overnight", tmp_path / "out", *toy, "evaluation={way: 3, queries: 2, episodes: 20}")
    assert [len(group.seeds) for group in outcome_of(record).tested_groups] == [3, 3, 3, 1]
    pairs = [(each.name, each.against) for each in kind_of(record).current_verdict().overall]
    assert pairs == [("CD-CLS", "baseline"), ("no domains", "CD-CLS"), ("untrained", "baseline")]


@pytest.mark.slow
def test_an_ablation_without_selection_images_has_a_report_and_no_winner(toys, tmp_path):
    targets, arms = {"near": {"path": str(toys.near), "role": "test"}}, {"a": {}, "b": {"domains.count": 0}}
    changes = {"trial.train.epochs": 1, "keep": "best"}
    study = write_study(tmp_path / "study.yaml", toys, changes, targets=targets, arms=arms, seeds=1)
    out = tmp_path / "out"
    record = run_here(study, out)
    score = record.trial(1).results["test"].score
    assert f"It has {score:.2f}% (" in write_report(record, pdfs=False).read_text()
    assert study_content(outcome_of(record), "a").metrics == [] and "best" not in result_tags(outcome_of(record))[1]

    assert "no selection images" in cli("export", out, "--out", tmp_path / "model", status=2).err
    assert "no selection images" in cli("compare", out, toys.backbone, status=2).err
    cli("export", out, "--trial", 1, "--out", tmp_path / "model")
    assert load_model(tmp_path / "model").settings.domains.count == 0


@pytest.mark.slow
def test_not_loading(ablate):
    record, trials, exports = ablate("not-loading")
    assert len(record.trainings) == 2
    for kept, replaced in [
        ("baseline", "not loaded"),
        ("head", "head not loaded"),
        ("head and CLS", "head and CLS not loaded"),
    ]:
        assert same_blocks(exports[kept], exports[replaced]) and not torch.equal(
            token(exports[kept]), token(exports[replaced])
        )
    assert [make_head(trials[arm].settings.adapt).trains_tokens for arm in ("head", "head and CLS")] == [False, True]


@pytest.mark.slow
def test_benchmark(ablate):
    record, trials, _ = ablate("benchmark")
    assert len(record.trainings) == 1 and all(trial.settings.adapt.method == arm for arm, trial in trials.items())
    assert [
        len(np.load(record.file(trial.results["test"].outcomes))["target0_shot1"]) for trial in trials.values()
    ] == [60, 4, 4]


def test_finetuning(ablate):
    record, trials, _ = ablate("finetuning")
    assert len(record.trainings) == 1 and all(trial.settings.adapt.cls == arm for arm, trial in trials.items())


@pytest.mark.slow
def test_block_position(ablate, deep):
    study = load_study("block-position")
    assert all(study.arm_settings(arm).cls.block == int(arm.split()[-1]) for arm in study.arms)
    arms = ["kept 7", "random 7", "kept 8", "kept 12", "CD-CLS 12"]
    record, _, exports = ablate("block-position", f"trial.backbone.name={deep}", arms=arms)
    assert len(record.trainings) == 4 and [export.block for export in exports.values()] == [7, 7, 8, 12, 12]
    assert same_blocks(exports["kept 7"], exports["random 7"]) and not same_blocks(exports["kept 7"], exports["kept 8"])


@pytest.mark.slow
def test_cluster_count(ablate):
    record, _, exports = ablate("cluster-count", "seeds=2")
    assert [len(export.extras["token_of_class"].unique()) for export in exports.values()] == [6, 1, 2, 4]
    baselines = [record.trials[trial.clusters_from] for trial in kind_of(record).candidates()["2 domains"]]
    assert [(trial.settings.domains.count, trial.settings.train.seed) for trial in baselines] == [(0, 0), (0, 1)]


@pytest.mark.slow
def test_backbones(ablate, tmp_path, monkeypatch):
    monkeypatch.setenv("CDCLS_IBOT", str(write_backbone(tmp_path / "ibot", seed=1)))
    monkeypatch.setenv("CDCLS_VIT_B", str(write_backbone(tmp_path / "base", embed_dim=32)))
    record, _, exports = ablate("backbones")
    assert [export.extras["domain_tokens"].shape for export in exports.values()] == [(0, 16), (6, 16), (0, 32), (6, 32)]
    assert record.manifest.verdicts[0].pairs[-1] == ("ViT-B paper", "ViT-B baseline")


def test_protonet(ablate):
    exports = ablate("protonet")[2]
    assert torch.equal(*(export.extras["classifier"] for export in exports.values()))  # no head was trained
    assert not same_blocks(*exports.values())


def test_redraw(ablate):
    exports = ablate("redraw")[2]
    assert torch.equal(*map(token, exports.values())) and not same_blocks(*exports.values())


@pytest.mark.slow
def test_successors(ablate):
    record, trials, exports = ablate("successors")
    assert len(record.trainings) == 6
    assert [arm for arm, trial in trials.items() if "orthogonality" in trial.curve[0].losses] == [
        arm for arm in trials if "CD-CLS" in arm
    ]
    assert not any(same_blocks(exports[arm], exports[against]) for arm, against in record.manifest.study.pairs())


@pytest.mark.slow
def test_styles(ablate):
    exports = ablate("styles")[2]
    assert [len(export.extras["domain_tokens"]) for export in exports.values()] == [0, 12, 6, 2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["paper", "wide", "best", "demo", "quick"])
def test_shipped_searches_run_at_toy_size(toys, deep, tmp_path, name):
    data = [
        f"source={toys.source}",
        f"targets={{near: {toys.near}}}",
        f"trial.backbone.name={deep}",
        "trial.backbone.image_size=8",
    ]
    record = run_here(
        name,
        tmp_path / "out",
        *data,
        "trial.train.epochs=1",
        "evaluation.queries=2",
        "evaluation.episodes=20",
        "search.trials=2",
        "confirm.seeds=1",
    )
    assert [trial.state for trial in ranking.trials_of_kind(record, "search")] == ["complete"] * 2
    assert record.manifest.verdicts[0].comparisons


def test_intervals_are_corrected_for_the_number_of_comparisons(toys, tmp_path):
    study = write_study(tmp_path / "s.yaml", toys, arms={"a": {}, "b": {"cls.block": 2}}, seeds=3)
    with scoring(lambda job: 50 + job.settings.cls.block):
        alone = run_here(study, tmp_path / "out").manifest.verdicts[-1].comparisons[0]
        among_two = run_here(study, tmp_path / "out", "arms.c.cls.block=3").manifest.verdicts[-1].comparisons[0]
    assert (alone.level, among_two.level) == (0.95, 0.975)
    assert among_two.difference == alone.difference and among_two.high > alone.high


def test_a_winner_is_explained_by_putting_each_setting_back(toys, tmp_path):
    space = {"cls.block": [1], "cls.init": ["pretrained"], "adapt.normalize": ["center"]}
    with scoring(lambda job: 80 if job.settings.adapt.normalize == "center" else 50):
        study = explaining_study(run_here(write_study(tmp_path / "s.yaml", toys, space=space), tmp_path / "search"))
    arms = {name: (study.arm_settings(name).cls.init, study.arm_settings(name).adapt.normalize) for name in study.arms}
    assert arms == {
        "winner": ("pretrained", "center"),
        "cls.init = random": ("random", "center"),
        "adapt.normalize = none": ("pretrained", "none"),
        "without CD-CLS": ("pretrained", "center"),
    }


@pytest.mark.slow
def test_the_example_loss_term_is_searched_and_left_out_of_the_controls(toys, tmp_path):
    data = [
        f"source={toys.source}",
        f"targets={{near: {toys.near}}}",
        f"trial.backbone.name={toys.backbone}",
        "trial.backbone.image_size=8",
    ]
    record = run_here(
        ROOT / "examples/centre_loss.yaml",
        tmp_path / "out",
        *data,
        "evaluation.queries=2",
        "search.trials=2",
        "confirm.finalists=0",
        "space.losses.centre.options.margin={low: 0, high: 0.001}",
    )
    assert "own/centre" not in record.trials[1].curve[0].losses
    for trial in ranking.trials_of_kind(record, "search"):
        losses, weight = trial.curve[0].losses, trial.params["losses.centre.weight"]
        assert losses["own/centre"] > 0
        assert losses["total"] == pytest.approx(
            losses["cross_entropy"] + 100 * losses["orthogonality"] + weight * losses["own/centre"]
        )


@pytest.mark.slow
def test_the_command_runs_an_ablation_on_a_searchs_data(searched, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "drive", partial(driver.drive, ray=False))
    monkeypatch.setattr("search.report.page.as_pdf", lambda chart: b"")  # saves time
    toy = [
        "--set",
        "evaluation.queries=1",
        "--set",
        "seeds=2",
        "--set",
        "max_seeds=null",
        "--set",
        "trial.train.epochs=1",
    ]
    ended = cli("ablate", "redraw", "--from", searched.folder, "--out", tmp_path / "out", *toy)
    assert "Best settings" in ended.out and "redrawn: " in ended.out
    assert "Beside the paper" in cli("status", tmp_path / "out", "--all").out
    assert [run.data.tags["kind"] for run in mlflow_runs(tmp_path / "out")[2]] == ["arm"] * 4
    cli("export", tmp_path / "out", "--out", tmp_path / "model")


@pytest.mark.slow
def test_an_ablation_of_too_many_trials_is_refused_before_its_data_is_read(toys, tmp_path):
    arms = {f"arm {index}": {"domains.orth_weight": index} for index in range(2000)}
    study = write_study(tmp_path / "study.yaml", toys, arms=arms, seeds=100, source="nowhere")
    error = cli("ablate", study, "--out", tmp_path / "out", status=2).err
    assert "2,000 arms with 100 seeds are 200,000 trials, and an ablation has at most 10,000" in error
    assert not (tmp_path / "out").exists()
