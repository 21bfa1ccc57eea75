"""Every setting of a trial and of its evaluation. The docstrings are the source of docs/reference/settings.md."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from cdcls.errors import suggest
from cdcls.methods.attention import AttentionSettings
from cdcls.methods.base import MethodSettings
from cdcls.methods.cd_cls import ClsSettings, DomainSettings
from cdcls.methods.contrastive import UnlabelledSettings
from cdcls.methods.registers import RegisterSettings
from cdcls.plugins import REFERENCE, Options, Reference
from cdcls.schema import Settings

DEFAULT_BACKBONE = "vit_small_patch16_224.dino"
HEADS = {
    "prototypes": "cdcls.adapt.prototypes:Prototypes",
    "ridge": "cdcls.adapt.linear:Ridge",
    "logistic": "cdcls.adapt.linear:Logistic",
    "finetune": "cdcls.adapt.finetune:Finetune",
    "transductive": "cdcls.adapt.finetune:Transductive",
}
BACKBONE_METHODS = {"norms": "cdcls.methods.parameters:Norms", "lora": "cdcls.methods.parameters:Lora"}
VIEWS = {"one": 1, "flip": 2, "dihedral": 8}
AFTER_TRAINING = ("features.", "adapt.")  # the settings that a trained model can still be given

Precision = Literal["auto", "fp32", "bf16"]
Role = Literal["split", "select", "test", "both"]
Part = Literal["select", "test"]
Seed = Annotated[int, Field(ge=0, lt=2**31)]


class BackboneSettings(Settings):
    name: str = DEFAULT_BACKBONE
    """A timm name, or a hub name or folder in Transformers format (`facebook/dinov2-small`)."""
    weights: str | None = None
    """A local weights file or folder, used instead of a download."""
    image_size: int = Field(224, ge=2, le=2048)
    """Side of the input in pixels, a multiple of the patch size. Position embeddings are resampled."""


class TrainSettings(Settings):
    objective: Literal["classifier", "protonet"] = "classifier"
    """Cross-entropy of a linear head without bias, or of prototypes on source episodes."""
    lr: float = Field(1e-3, gt=0)
    """The head's learning rate. AdamW."""
    backbone_lr_scale: float = Field(1e-4, ge=0)
    """The backbone's learning rate divided by `train.lr`; 0 freezes the backbone."""
    parameters: Literal["all", "norms", "lora"] = "all"
    """What learns in the backbone, at its rate: everything, the layer norms and biases, or low-rank updates to the
    attention's projections. The last two usually want a higher `train.backbone_lr_scale`."""
    lora_rank: int = Field(8, ge=1, le=1024)
    """The rank of those updates under `lora`."""
    schedule: Literal["constant", "cosine"] = "constant"
    """After the warm-up, `cosine` lowers every rate step by step, to zero at the end of the last epoch."""
    warmup_epochs: int = Field(0, ge=0)
    """Every rate rises linearly, step by step, over so many epochs."""
    label_smoothing: float = Field(0.0, ge=0, le=1)
    """The share of the cross-entropy's target that is spread over all classes."""
    weight_decay: float = Field(0.01, ge=0)
    """AdamW's weight decay, on everything that learns."""
    batch_size: int = Field(128, ge=1)
    """Images per step under `classifier`."""
    epochs: int = Field(100, ge=0)
    """Passes over the source. 0 skips training; `cls.*` still applies."""
    seed: Seed = 0
    """Fixes the random tokens, the head, the order of images and their augmentation."""
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware has it. Weights and optimiser stay in fp32."""
    augment: Literal["batched", "exact"] = "batched"
    """`batched` crops, jitters and flips cached pixels on the device. `exact` decodes each file anew."""
    styles: tuple[str, ...] | Literal["targets"] = ()
    """Targets whose selection images each lend their Fourier amplitude to one more copy of the source;
    `targets` names all that have selection images."""
    way: int = Field(5, ge=2)
    """Classes per source episode under `protonet`."""
    shot: int = Field(5, ge=1)
    """Support images per class under `protonet`."""
    queries: int = Field(15, ge=1)
    """Query images per class under `protonet`."""

    @field_validator("styles", mode="before")
    @classmethod
    def _read_no_styles(cls, value: Any) -> Any:
        return () if value in (None, "none") else value

    def inert(self, trial: "TrialSettings") -> set[str]:
        inert = {"way", "shot", "queries"} if self.objective == "classifier" else {"batch_size"}
        if self.warmup_epochs >= self.epochs:
            inert.add("schedule")
        if trial.unlabelled.weight:
            inert.add("backbone_lr_scale")
        if not trial.learning_rates()["backbone"]:
            inert |= {"parameters", "lora_rank"}
        elif self.parameters != "lora":
            inert.add("lora_rank")
        return inert


class FeatureSettings(Settings):
    blocks: Literal["last", "last4", "spread", "all"] | Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = "last"
    """Whose outputs are read: `last`, `last4`, `spread` (four, evenly spaced up to the last), `all`, or a list."""
    parts: tuple[Literal["cls", "mean", "std"], ...] = Field(("cls",), min_length=1)
    """What is read of each: any of `cls`, and the `mean` and `std` of its patch tokens. Each is scaled to length 1,
    unless the last `cls` is all."""
    views: Literal["one", "flip", "dihedral"] = "one"
    """Average the features over an image and its mirror image, or all eight flips and turns. Each costs a pass."""
    crop: Literal["center", "whole"] = "center"
    """`center` resizes an image to 1.15 × the size and crops it. `whole` keeps its edges."""
    neighbours: int = Field(0, ge=0, le=1000)
    """Mix each image's features with those of so many of its nearest unlabelled images. 0 is off."""

    @field_validator("blocks", "parts", mode="before")
    @classmethod
    def _read_list(cls, value: Any) -> Any:
        """Read a list, a single value, or several between commas as on a command line."""
        if value in ("last", "last4", "spread", "all") or not isinstance(value, int | str):
            return value
        return [item.strip() for item in str(value).split(",")]

    @field_validator("blocks", "parts")
    @classmethod
    def _order(cls, value: Any) -> Any:
        return value if isinstance(value, str) else tuple(sorted(set(value)))

    def beyond_last_cls(self) -> dict[str, Any]:
        """The settings by which these features are more than a stock ViT's: the last CLS token of one view."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"crop"})


class AdaptSettings(Settings):
    method: str = "prototypes"
    """The head, which turns support features into a classifier: `prototypes`, `ridge`, `logistic`, `finetune`,
    `transductive`, or `module:Class` for a subclass of `cdcls.Head`."""
    normalize: Literal["none", "center"] = "none"
    """For `prototypes` and `finetune`: `center` L2-normalises features, subtracts the support mean, and normalises
    again."""
    penalty: float = Field(1.0, ge=1e-4)
    """The L2 penalty of `ridge` and `logistic`, relative to the support's variance."""
    standardize: bool = False
    """For `ridge` and `logistic`: divide each feature by √(its variance over the support + the mean such variance).
    On wide features this takes several times as long."""
    cls: Literal["train", "fix", "decouple"] = "train"
    """What finetuning does to the CLS token. `decouple` freezes it and trains a token per support class."""
    steps: int = Field(10, ge=0)
    """Finetuning steps, each on the whole support set."""
    lr: float = Field(0.1, ge=0)
    """The classifier's learning rate. SGD with momentum 0.9."""
    cls_lr: float = Field(1e-4, ge=0)
    """The learning rate of the CLS token, or of the class tokens under `decouple`. Adam."""
    orth_weight: float = Field(100.0, ge=0)
    """λ under `decouple`."""
    options: Options = {}
    """Keyword arguments of a head of your own."""

    @field_validator("method")
    @classmethod
    def _check_method(cls, method: str) -> str:
        if method not in HEADS and not re.match(REFERENCE, method):
            raise ValueError(f"{method!r} is neither a shipped head nor `module:Class`. {suggest(method, HEADS)}")
        return method


class LossSettings(Settings):
    function: Reference
    """`module:callable`. It is called with a `cdcls.Step` and the options, and returns a scalar tensor."""
    weight: float = 1.0
    """The term's factor in the loss; 0 switches it off."""
    options: Options = {}
    """Keyword arguments of the function."""


class UserMethodSettings(Settings):
    class_: Reference = Field(alias="class")
    """`module:Class`, a subclass of `cdcls.Method`."""
    options: Options = {}
    """Keyword arguments of its constructor."""
    lr_scale: float = Field(1.0, ge=0)
    """The learning rate of its parameters divided by `train.lr`."""
    enabled: bool = True
    """If false, the trial trains without it."""
    unlabelled: bool = False
    """Whether it trains on the targets' unlabelled images, which it then finds in `setup.unlabelled`."""


class TrialSettings(Settings):
    backbone: BackboneSettings = BackboneSettings()
    cls: ClsSettings = ClsSettings()
    domains: DomainSettings = DomainSettings()
    attention: AttentionSettings = AttentionSettings()
    registers: RegisterSettings = RegisterSettings()
    unlabelled: UnlabelledSettings = UnlabelledSettings()
    train: TrainSettings = TrainSettings()
    features: FeatureSettings = FeatureSettings()
    adapt: AdaptSettings = AdaptSettings()
    losses: dict[str, LossSettings] = {}
    methods: dict[str, UserMethodSettings] = {}

    @model_validator(mode="after")
    def _check_styles(self) -> Self:
        if self.domains.count and self.domains.assign.startswith("style") and not self.train.styles:
            raise ValueError(f"domains.assign: {self.domains.assign} needs styles. Set train.styles: targets.")
        return self

    @property
    def token_seed(self) -> int:
        return self.train.seed if self.cls.seed is None else self.cls.seed

    @property
    def trains_on_unlabelled(self) -> bool:
        own = any(method.enabled and method.unlabelled for method in self.methods.values())
        return self.train.epochs > 0 and (self.unlabelled.weight > 0 or own)

    @property
    def uses_unlabelled(self) -> bool:
        return self.trains_on_unlabelled or self.features.neighbours > 0

    def method_groups(self) -> dict[str, MethodSettings]:
        return {name: group for name, group in self if isinstance(group, MethodSettings)}

    def with_default_methods(self) -> Self:
        """CD-CLS as the paper has it, and no other method."""
        defaults = {name: type(group)() for name, group in self.method_groups().items()}
        return self.model_copy(update=defaults | {"losses": {}, "methods": {}})

    def own_code(self) -> set[str]:
        """The `module:attribute` of each of the user's methods, loss terms and heads that this trial runs."""
        references = {self.adapt.method} - HEADS.keys()
        if self.train.epochs:
            references |= {term.function for term in self.losses.values() if term.weight}
            references |= {method.class_ for method in self.methods.values() if method.enabled}
        return references

    def can_train_on(self) -> bool:
        """Whether its epochs are the first ones of a longer training. A user's method may plan by `train.epochs`."""
        return self.train.schedule == "constant" and not any(method.enabled for method in self.methods.values())

    def learning_rates(self) -> dict[str, float]:
        """The absolute rate of each group of parameters; 0 where a group is frozen or absent."""
        lr = self.train.lr
        backbone = self.unlabelled.lr if self.unlabelled.weight else lr * self.train.backbone_lr_scale
        rates = {
            "head": lr if self.train.objective == "classifier" else 0.0,
            "backbone": backbone,
            "cls": backbone if self.cls.train else 0.0,
        }
        for group in self.method_groups().values():
            rates |= group.learning_rates(lr)
        return rates | {f"methods.{name}": lr * own.lr_scale for name, own in self.methods.items() if own.enabled}

    @property
    def view_size(self) -> int:
        """Of the unlabelled images in training."""
        return min(self.unlabelled.image_size or self.backbone.image_size, self.backbone.image_size)

    def images_per_epoch(self, source_images: int) -> int:
        """How many images an epoch sends through the backbone. Views of unlabelled ones count by their area."""
        train, unlabelled = self.train, self.unlabelled
        batch = train.batch_size if train.objective == "classifier" else train.way * (train.shot + train.queries)
        steps = math.ceil(source_images / batch) or unlabelled.steps
        views = 2 * unlabelled.batch_size * steps if self.trains_on_unlabelled else 0
        return source_images + round(views * (self.view_size / self.backbone.image_size) ** 2)

    def clusters_needed(self, classes: int) -> int | None:
        """How many k-means clusters of the source's classes this training needs, if any."""
        count = self.domains.count
        clustered = self.train.epochs > 0 and self.domains.assign == "cluster"
        return count if clustered and count != "classes" and 1 < count < classes else None


class EvaluationSettings(Settings):
    way: int = Field(5, ge=2)
    """Classes per episode."""
    shots: tuple[Annotated[int, Field(ge=1)], ...] = Field((1, 5), min_length=1)
    """Support images per class. Each value is evaluated, and the score is their mean."""
    queries: int = Field(15, ge=1)
    """Query images per class."""
    balance: Literal["balanced", "dirichlet"] = "balanced"
    """`dirichlet` divides as many queries unevenly, by class shares from a symmetric Dirichlet with parameter 2."""
    episodes: int = Field(2000, ge=2, le=1_000_000)
    """Episodes per target and shot."""
    finetune_episodes: int = Field(100, ge=2)
    """How many of those episodes are used where finetuning trains a token."""
    seed: Seed = 0
    """This seed alone fixes the selection/test split and the episodes."""
    disjoint_groups: bool | Literal["format 3"] = True
    """Keep a group (patient, lesion, near copies) out of an episode's queries when it is in its support. The paper's
    protocol does not. `format 3` is what `true` drew in studies up to that format, which set it by themselves."""

    @field_validator("shots", mode="before")
    @classmethod
    def _read_one_shot(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | str) else value

    @field_validator("shots")
    @classmethod
    def _order_shots(cls, shots: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(shots)))

    @property
    def images_per_class(self) -> int:
        return max(self.shots) + self.queries
