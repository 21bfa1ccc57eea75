"""Equal work has an equal name, and other work has another."""

from typing import Literal, get_args, get_origin

import pytest

from cdcls.keys import evaluation_key_fields, training_key_fields
from cdcls.schema import Settings
from cdcls.settings import TrialSettings
from cdcls.storage import digest
from tests.toys import PROBE, PROTONET

LIVE = TrialSettings().replace(
    PROBE
    | {"losses.term.function": "a:b", "losses.term.options.x": 1, "methods.probe.options.strength": 0.5}
    | {"attention.drop": 0.5, "registers.count": 1, "train.styles": ["a"], "unlabelled.weight": 1}
    | {"adapt.method": "finetune", "adapt.cls": "decouple"}
)
# What a setting needs besides to have an effect, and another value for one whose type suggests none.
NEEDS = dict.fromkeys(["train.way", "train.shot", "train.queries"], PROTONET)
NEEDS |= {name: {"adapt.method": "ridge"} for name in ("adapt.penalty", "adapt.standardize")}
NEEDS["train.lora_rank"] = {"train.parameters": "lora"}
NEEDS["train.backbone_lr_scale"] = {"unlabelled.weight": 0}
OTHER = {
    "cls.seed": 7,
    "domains.count": 2,
    "unlabelled.image_size": 64,
    "train.styles": ["b"],
    "features.blocks": "all",
    "features.parts": ["mean"],
    "adapt.method": "prototypes",
    "losses.term.function": "a:c",
    "methods.probe.class": "a:C",
}
NAMED_BY_THEIR_TENSORS = {"backbone.name", "backbone.weights"}


def name_of(settings):
    return digest([training_key_fields(settings, 6), *evaluation_key_fields(settings)])


def other_value(name, value):
    if name in OTHER:
        return OTHER[name]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1 if isinstance(value, int) else value / 2 + 0.1
    group, key = name.split(".")
    choices = type(getattr(LIVE, group)).model_fields[key].annotation
    assert get_origin(choices) is Literal, f"add another value of {name} to OTHER"
    return next(choice for choice in get_args(choices) if choice != value)


@pytest.mark.parametrize("name", sorted(LIVE.dotted().keys() - NAMED_BY_THEIR_TENSORS))
def test_every_setting_changes_the_name(name):
    before = LIVE.replace(NEEDS.get(name, {}))
    assert name_of(before.replace({name: other_value(name, before.dotted()[name])})) != name_of(before)


def test_a_setting_that_nobody_told_the_hash_of_counts():
    class Mixup(Settings):
        alpha: float = 0.0

    class Forked(TrialSettings):
        mixup: Mixup = Mixup()

    assert name_of(Forked().replace({"mixup.alpha": 0.3})) != name_of(Forked().replace({"mixup.alpha": 0.2}))


def test_the_order_of_a_users_methods_counts():
    one, other = {"methods.a.class": "a:A"}, {"methods.b.class": "b:B"}
    assert name_of(TrialSettings().replace(one | other)) != name_of(TrialSettings().replace(other | one))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({}, "1662f81b5db046e3"),
        ({"train.epochs": 0}, "e4a07a75611d24e4"),
        ({"train.epochs": 0, "cls.init": "pretrained", "cls.train": True}, "7d04eae8f7c17e15"),
        ({"cls.init": "pretrained", "cls.redraw": True, "cls.at_test": "random"}, "6e0af850f98e11f7"),
        ({"domains.count": 1, "cls.init_std": 0}, "866c3bcfa9477ff7"),
        ({"domains.count": 6, "domains.train": False}, "09b021a5c5bc03c3"),
        (
            {"losses.a.function": "m:f", "losses.a.options.x": 1, "losses.b.function": "m:g", "losses.b.weight": 0},
            "5c688d60f8094011",
        ),
        ({"adapt.method": "finetune", "adapt.cls": "fix"}, "d33f11e823c238d7"),
        ({"adapt.method": "finetune", "adapt.steps": 0}, "a9636cbb29cdc7fc"),
        ({"adapt.method": "finetune", "adapt.cls": "decouple"}, "f396d2a92d5c0dd1"),
        ({"adapt.method": "transductive"}, "1f31bbed53826e6d"),
        ({"adapt.method": "transductive", "adapt.cls": "fix"}, "8f16926fb7e3dac1"),
    ],
    ids=str,
)
def test_names_are_the_first_releases(change, name):
    assert name_of(TrialSettings().replace(change)) == name
