import re

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cdcls import InputError
from search.launch.checks import check_axes
from search.study import Range, load_study, override, shipped_studies
from search.study.yaml_reader import parse_yaml
from tests.toys import cli, without_ray, write_study

DATA = "source: s\ntargets: {t: t}\n"


def load(tmp_path, text, *overrides):
    (tmp_path / "study.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_study(str(tmp_path / "study.yaml"), overrides)


def test_layers_merge_and_paths_follow_their_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CDCLS_DATA", "/big")
    monkeypatch.chdir("/")
    text = "extends: paper\ntargets: {007: '${ABSENT:-mine}'}\ntrial: {cls.block: 2, train: {lr: 1e-4}}"
    study = load(
        tmp_path, text, "targets.other=here", "targets.007.role=test", "space.domains.count=null", "search.trials=80"
    )
    assert study.source.path == "/big/miniImagenet"
    assert {name: (spec.path, spec.role) for name, spec in study.targets.items()} == {
        "007": (f"{tmp_path}/mine", "test"),
        "other": ("/here", "split"),
    }
    assert (study.trial.train.lr, study.trial.train.epochs, study.trial.cls.block, study.search.trials) == (
        1e-4,
        100,
        2,
        80,
    )
    assert list(study.space) == ["domains.orth_weight", "domains.lr_scale"]


def test_a_setting_is_fixed_or_searched_whichever_was_said_last(tmp_path):
    study = load(tmp_path, "extends: demo", "trial.cls.block=3", "space.train.batch_size={low: 8, high: 32}")
    assert "cls.block" not in study.space and study.trial.train.batch_size == 128
    assert study.space["train.batch_size"] == Range(low=8, high=32)


def test_a_settings_type_decides_whether_its_range_is_of_integers(tmp_path):
    space = load(
        tmp_path, DATA + "space: {cls.block: {low: 1.0, high: 4}, domains.orth_weight: {low: 1, high: 4}}"
    ).space
    assert [type(axis.low) for axis in space.values()] == [int, float]


def test_an_ablation_drops_the_search_that_it_inherits(tmp_path):
    study = load(tmp_path, "extends: demo\narms: {a: , b: {cls: {block: 2}}}", "arms.b.domains.count=0")
    assert not study.space and study.search.trials == 50
    assert study.arms == {"a": {}, "b": {"cls.block": 2, "domains.count": 0}}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("1.5h", 5400), ("1d12h", 129_600), ("01:30:00", 5400), ("2-00:00:05", 172_805), ("10 min", 600)],
)
def test_durations(tmp_path, text, seconds):
    assert load(tmp_path, DATA + f"search:\n  time: {text}").search.time == seconds


@pytest.mark.parametrize("text", ["1h30", "500ms", "1month", "2 moments", "1 5", "1:30", "1,5h", "-1h", "h"])
def test_a_duration_that_could_be_misread_is_refused(tmp_path, text):
    with pytest.raises(InputError, match="is no duration"):
        load(tmp_path, DATA, f"search.budget={text}")


def test_changing_the_arms_keeps_the_budget(tmp_path):
    search = "search: {budget: 1h, trials: 7}\n"
    ablation = load(tmp_path, DATA + search + "kind: ablation\narms: {a: }", "arms.b={cls.block: 2}")
    for study in (ablation, override(ablation, ["arms.b.cls.block=3"], "")):
        assert (study.kind, list(study.arms), study.search.budget) == ("ablation", ["a", "b"], 3600)
    was_search = load(tmp_path, DATA + search + "space: {cls.block: [1, 2]}", "arms.b={cls.block: 2}")
    assert (was_search.space, was_search.search.budget, was_search.search.trials) == ({}, 3600, 50)


@pytest.mark.parametrize("written", ["train.epochs: 2", "train: {epochs: 2}"])
@pytest.mark.parametrize("removal", ["search.proxy.train.epochs=null", "search.proxy={train.epochs: null}"])
def test_null_removes_a_key_of_the_proxy(tmp_path, written, removal):
    text = DATA + f"search: {{proxy: {{{written}, backbone.image_size: 112}}}}"
    for study in (load(tmp_path, text, removal), override(load(tmp_path, text), [removal], "")):
        assert study.search.proxy == {"backbone.image_size": 112}


@pytest.mark.parametrize(
    ("bounds", "kind"), [("low: 0, high: 0.5", float), ("low: 0, high: 1, step: 0.5", float), ("low: 0, high: 4", int)]
)
def test_a_fraction_makes_an_options_range_one_of_fractions(tmp_path, bounds, kind):
    method = "trial: {methods.m: {class: 'm:M', options: {strength: 0}}}\n"
    study = load(tmp_path, DATA + method + f"space: {{methods.m.options.strength: {{{bounds}}}}}")
    (axis,) = study.updated().space.values()
    assert (type(axis.low), type(axis.high)) == (kind, kind)


def test_a_variable_reads_as_if_it_had_been_typed(tmp_path, monkeypatch):
    monkeypatch.setenv("RATE", "1e-3")
    options = "{on: '${ABSENT:-false}', rate: '${RATE}', count: '${ABSENT:-3}', name: 'v${ABSENT:-3}', text: 'false'}"
    study = load(tmp_path, DATA + f"trial: {{methods.m: {{class: 'm:M', options: {options}}}}}")
    assert study.trial.methods["m"].options == {"on": False, "rate": 0.001, "count": 3, "name": "v3", "text": "false"}


def test_a_backbones_path_follows_its_file_wherever_it_is_named(tmp_path):
    (tmp_path / "mine").mkdir()
    text = """space:
  cls.block: [1, 2]
  backbone.name: {choices: [hub/name, mine], when: {cls.block: [2]}}
  train.lr: {choices: [0.1], when: {backbone: {name: mine}}}
search: {first: [{backbone.name: mine}], proxy: {backbone.weights: small.pth}}"""
    study, mine = load(tmp_path, DATA + text), str(tmp_path / "mine")
    assert study.settings_at({"cls.block": 2, "backbone.name": mine, "train.lr": 0.1}).train.lr == 0.1
    assert study.space["backbone.name"] == ["hub/name", mine] and study.first_points() == [{"backbone.name": mine}]
    assert study.search.proxy == {"backbone.weights": str(tmp_path / "small.pth")}


@pytest.mark.parametrize("name", shipped_studies())
def test_every_axis_of_a_shipped_study_has_an_effect(name):
    assert check_axes(load_study(name)) is None


def test_one_training_of_a_grid_search_is_no_grid(toys, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    changes = {"search.sampler": "grid", "trial.train.epochs": 1, "resources.cpus": "auto"}
    study = write_study(tmp_path / "study.yaml", toys, changes, space={"train.lr": [0.001]})
    with without_ray():
        assert "The grid" not in cli("train", study, "--out", tmp_path / "out").out
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize("name", shipped_studies())
def test_a_shipped_study_survives_being_printed_saved_and_resolved(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    study = load_study(name)
    assert load(tmp_path, cli("spaces", name).out) == study == study.updated()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trial: {domains: {orth_wieght: 1}}", "trial.domains: unknown key 'orth_wieght'. Did you mean 'orth_weight'"),
        ("serach: {}", "Did you mean 'search'"),
        ("space: {orth_weight: [1]}", "Did you mean 'domains.orth_weight'"),
        ("source: again", "line 3: duplicate key 'source'"),
        ("trial: {cls.block: 1, cls: {block: 2}}", "duplicate key 'cls.block'"),
        ("space: {cls.block: {low: 3, high: 2}}", "range from 3 to 2 is empty"),
        ("space: {cls.block: []}", "one or more choices"),
        ("space: {cls.block: {low: 1.5, high: 2}}", "cls.block is 1.5"),
        ("space: {domains.orth_weight: {low: 0, high: 2, log: true}}", "cannot start at 0"),
        ("space: {cls.init: [random, pretraned]}", "'pretraned'"),
        ("space: {train.epochs: [1, 2]}", "early_stopping: none"),
        ("space: {cls.block: [1, 2]}\ntrial: {cls: {block: 2}}", "both fixed at 2 and searched"),
        ("trial: {train: {epochs: true}}", "epochs cannot be true"),
        ("trial:\n  train:\n    lr: 0,001", "lr is '0,001'"),
        ("trial:\n\ttrain: {}", "line 4.*not tabs"),
        ("arms: {a: {}, b: {against: c}}", "no other arm is 'c'"),
        ("extends: study.yaml", "extends itself"),
        ("description: ${SURELY_NOT_SET}", "SURELY_NOT_SET} is not set"),
        ("description: !!python/object/apply:os.getcwd []", "not supported"),
        ("description: " + "[" * 5000, "nested more than"),
        ("description: &loop [*loop]", "aliases expand"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(9)),
            "aliases expand",
        ),
        ("#" * 2**20, "larger than 1 MiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as error:
        load(tmp_path, DATA + text)
    assert "study.yaml" in str(error.value)


@pytest.mark.slow
@given(
    rate=st.floats(1e-12, 1e3),
    notation=st.sampled_from(["{!r}", "{:.17e}", "{:.17E}", "'{!r}'"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", " \t\n", "  # note\n\n"]),
    indent=st.sampled_from([" ", "    ", "\u00a0\u00a0"]),
)
def test_a_study_reads_the_same_however_it_was_saved(tmp_path_factory, rate, notation, encoding, ending, indent):
    text = f"{DATA}description: Größe\ntrial:\n{indent}train.lr: {notation.format(rate)}\n".replace("\n", ending)
    study = load(tmp_path_factory.getbasetemp(), text.encode(encoding))
    assert (study.trial.train.lr, study.description) == (rate, "Größe")


WORDS = st.sampled_from(
    [
        "trial",
        "space",
        "arms",
        "targets",
        "source",
        "model",
        "cls",
        "cls.block",
        "path",
        "low",
        "high",
        "losses",
        "imports",
        "backbone.name",
        "against",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.slow
@given(st.dictionaries(WORDS, VALUES, max_size=3), st.lists(WORDS, min_size=1, max_size=3), VALUES)
def test_any_structure_gives_a_study_or_a_message(tmp_path_factory, tree, keys, value):
    assert parse_yaml(yaml.safe_dump(tree), "") == tree
    override = f"{'.'.join(keys)}={yaml.safe_dump([value], default_flow_style=True)[1:-2]}"
    for content, overrides in ((tree, []), ({}, [override])):
        try:
            assert load(
                tmp_path_factory.getbasetemp(), yaml.safe_dump({"extends": "paper"} | content), *overrides
            ).targets
        except InputError as error:
            assert str(error)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("space.cls.block={low: 1, high: 12}", "cls.block is 12, but .* has 3 blocks"),
        ("evaluation.queries=5", r"need 7 images per class in each half.*class0 \(6\)"),
        ("targets.far=nowhere", "nowhere does not exist"),
        ("source=https://host/images", "https://host/images is an address"),
        ("trial.domains.count=7", "the source has 6 classes"),
        ("trial.backbone.image_size=18", "not a multiple"),
        ("trial.train.objective=protonet", "protonet's episodes need"),
        ("trial.train.styles=[naer]", "Did you mean 'near'"),
        ("trial.losses.mine.function=absent:term", "No module named 'absent'"),
        ("space.train.lora_rank=[2, 4]", "lora_rank has no effect in any trial.* with train.parameters: lora"),
        ("space.adapt.penalty=[1, 2]", "penalty has no effect in any trial.* with adapt.method: ridge"),
        ("trial.domains.count=0", "orth_weight has no effect.* with domains.count: classes"),
        ("space.train.lr={choices: [0.1], when: {domains.count: [3]}}", "when asks for .*, which no trial has"),
        ("space.train.lr={choices: [0.1], when: {train.schedule: cosine}}", "which no trial has"),
        ("space.train.lr={choices: [0.1], when: {domains.orth_weight: 10}}", "which no trial has"),
        ("resources.gpus=1", "the cluster has no GPU"),
        ("resources.cpus=4096", "the largest node has"),
        ("search.trials", "write KEY=VALUE"),
    ],
)
def test_what_can_be_known_beforehand_is_refused_before_anything_is_written(
    toys, tmp_path, monkeypatch, override, message
):

    monkeypatch.setenv("CDCLS_DEVICE", "cpu")
    ended = cli(
        "search", write_study(tmp_path / "study.yaml", toys), "--out", tmp_path / "out", "--set", override, status=2
    )
    assert re.search(message, ended.err), ended.err
    assert not (tmp_path / "out").exists()


def test_a_dry_run_prints_the_plan_and_drops_impossible_counts(toys, tmp_path):
    study = write_study(tmp_path / "study.yaml", toys, {"confirm.finalists": 1})
    dry = ["search", study, "--out", tmp_path / "out", "--dry-run", "--set", "space.domains.count=[2, 6, 8, classes]"]
    ended = cli(*dry, "--json")
    assert ended.json()["study"]["space"]["domains.count"] == [2, "classes"]
    assert "6 classes, so these values or arms are left out: 8" in ended.err
    assert ended.json()["stages"]["confirmation"]["trainings"] == 3 + 2 + 2  # a control has one seed already
    assert "Disk: up to" in cli(*dry).out and not (tmp_path / "out").exists()


def test_out_never_overwrites_another_folder(toys, tmp_path):
    assert (
        "is not a study" in cli("search", write_study(tmp_path / "study.yaml", toys), "--out", tmp_path, status=2).err
    )
    assert [path.name for path in tmp_path.iterdir()] == ["study.yaml"]


def test_only_the_papers_own_targets_let_a_group_be_in_both_support_and_queries():
    assert load_study({"extends": "components"}).evaluation.disjoint_groups is False
    assert load_study({"extends": "components", "targets": {"mine": "photos"}}).evaluation.disjoint_groups is True
