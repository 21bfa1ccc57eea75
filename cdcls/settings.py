"""Every setting of a trial and of its evaluation. The docstrings are the source of docs/settings.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from cdcls.schema import Settings

DEFAULT_BACKBONE = "vit_small_patch16_224.dino"

Precision = Literal["auto", "fp32", "bf16"]
Method = Literal["prototypes", "finetune", "transductive"]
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


class ClsSettings(Settings):
    init: Literal["random", "pretrained"] = "random"
    """Where the CLS token comes from. Its pretrained position embedding is added in both cases."""
    init_std: float = Field(0.02, ge=0)
    """Standard deviation of the random token; 0 gives a zero token."""
    train: bool = False
    """Whether the token learns, at the backbone's rate."""
    block: int = Field(1, ge=1)
    """The token joins the sequence before this block. 1 is the stock ViT."""
    redraw: bool = False
    """Draw a new random token at every training step."""
    at_test: Literal["kept", "random"] = "kept"
    """`random` evaluates with a fresh seeded token: the paper's "not loading CLS"."""

    @model_validator(mode="after")
    def _check_redraw(self) -> Self:
        if self.redraw and self.train:
            raise ValueError("a token that is redrawn at every step cannot learn. Set redraw or train to false.")
        return self


class DomainSettings(Settings):
    count: Annotated[int, Field(ge=0)] | Literal["classes"] = "classes"
    """Number of domain tokens: 0 for none, `classes` for one per source class. From 2 to classes − 1, classes
    are grouped by k-means on the trained baseline's classifier."""
    orth_weight: float = Field(100.0, ge=0)
    """λ, the weight of the mean absolute cosine between the CLS token and the domain tokens."""
    lr_scale: float = Field(0.01, ge=0)
    """The domain tokens' learning rate divided by `train.lr`."""
    init_std: float = Field(0.009, ge=0)
    """Standard deviation of the initial domain tokens."""
    train: bool = True
    """If false, the domain tokens stay random."""
    assign: Literal["cluster", "random", "style", "style_and_class"] = "cluster"
    """Which token an image gets: its class's, a random one at each step, its style's, or its style and
    class's. The last two need `train.styles`, and set the number of tokens themselves."""
    combine: Literal["add", "prompt"] = "add"
    """Add the domain token to the CLS token, or put it in the sequence as a token of its own."""


class TrainSettings(Settings):
    objective: Literal["classifier", "protonet"] = "classifier"
    """Cross-entropy of a linear head without bias, or of prototypes on source episodes."""
    lr: float = Field(1e-3, gt=0)
    """The head's learning rate. AdamW, constant."""
    backbone_lr_scale: float = Field(1e-4, ge=0)
    """The backbone's learning rate divided by `train.lr`; 0 freezes the backbone."""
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


class AdaptSettings(Settings):
    method: Method = "prototypes"
    """How an episode's support images become a classifier."""
    normalize: Literal["none", "center"] = "none"
    """`center` L2-normalises features, subtracts the support mean, and normalises again."""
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

    @property
    def trains_tokens(self) -> bool:
        """Whether every step has to run the backbone, which is what makes an episode expensive."""
        return self.method != "prototypes" and self.cls != "fix" and self.steps > 0 and self.cls_lr > 0


class LossSettings(Settings):
    function: str = Field(pattern=r"^[\w.]+:[\w.]+$")
    """`module:callable`. It is called with a `cdcls.Step` and the options, and returns a scalar tensor."""
    weight: float = 1.0
    """The term's factor in the loss; 0 switches it off."""
    options: dict[str, bool | int | float | str] = {}
    """Keyword arguments of the function."""


class TrialSettings(Settings):
    backbone: BackboneSettings = BackboneSettings()
    cls: ClsSettings = ClsSettings()
    domains: DomainSettings = DomainSettings()
    train: TrainSettings = TrainSettings()
    adapt: AdaptSettings = AdaptSettings()
    losses: dict[str, LossSettings] = {}

    @model_validator(mode="after")
    def _check_styles(self) -> Self:
        if self.domains.count and self.domains.assign.startswith("style") and not self.train.styles:
            raise ValueError(f"domains.assign: {self.domains.assign} needs styles. Set train.styles: targets.")
        return self

    def learning_rates(self) -> dict[str, float]:
        """The absolute rate of each group of parameters; 0 where a group is frozen or absent."""
        backbone = self.train.lr * self.train.backbone_lr_scale
        domains_learn = self.domains.count != 0 and self.domains.train
        return {
            "head": self.train.lr if self.train.objective == "classifier" else 0.0,
            "backbone": backbone,
            "cls": backbone if self.cls.train else 0.0,
            "domains": self.train.lr * self.domains.lr_scale if domains_learn else 0.0,
        }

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
    episodes: int = Field(2000, ge=2, le=1_000_000)
    """Episodes per target and shot."""
    finetune_episodes: int = Field(100, ge=2)
    """How many of those episodes are used where finetuning trains a token."""
    seed: Seed = 0
    """This seed alone fixes the selection/test split and the episodes."""
    disjoint_groups: bool = False
    """Keep a group (patient, lesion, lot) out of an episode's queries when it is in its support."""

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

    def episodes_for(self, adapt: AdaptSettings) -> int:
        return min(self.episodes, self.finetune_episodes) if adapt.trains_tokens else self.episodes
