"""Source training, one epoch at a time. It knows no method by name."""

import logging
import math
import random
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cdcls import hardware
from cdcls.errors import WrongReturnError
from cdcls.methods.base import Batch, Hooks, LeadingTokens, Setup, Step
from cdcls.model import Backbone, ClsViT, build_model, in_chunks, random_tokens, read_tensors, write_tensors
from cdcls.model.tensors import host_copies
from cdcls.model.vit import NO_HOOKS
from cdcls.settings import TrialSettings
from cdcls.training.batches import Batches, EmptyBatches, Source, UnlabelledImages
from cdcls.training.cuda_graph import CudaGraphStep, can_use_cuda_graphs
from cdcls.training.hooks import MethodChain
from cdcls.training.optimizer import build_optimizer, load_optimizer, optimizer_tensors, rate_factor
from cdcls.training.preparing import PreparedModel, Pretrained, plain_model

log = logging.getLogger(__name__)

_LEARNS = "/requires_grad"


class Trainer:
    def __init__(
        self,
        backbone: Backbone,
        settings: TrialSettings,
        source: Source,
        device: torch.device,
        clusters: list[int] | None = None,
        halvings: int = 0,
    ) -> None:
        self.backbone, self.settings, self.device, self.epoch = backbone, settings, device, 0
        self.epoch_losses: dict[str, float] = {}
        train, width, size = settings.train, backbone.architecture.width, settings.backbone.image_size
        classes, styles = len(source.dataset.classes) if source.dataset else 0, 1 + len(source.styles)
        self.batches: Batches | EmptyBatches = (
            Batches(source, train, size, device) if classes else EmptyBatches(settings.unlabelled.steps, size, device)
        )
        self.epoch_images = settings.images_per_epoch(len(source.dataset or ()) * styles)
        patch = backbone.architecture.patch_size
        view_size = max(1, settings.view_size // patch) * patch
        unlabelled = UnlabelledImages(source.unlabelled, view_size, device) if source.unlabelled else None

        self.model: ClsViT = build_model(backbone, settings)
        self.model.halvings = halvings
        head_std = 1 / math.sqrt(3 * width)  # that of nn.Linear
        self.classifier = nn.Parameter(random_tokens(classes, width, head_std, train.seed, "head").to(device))
        self._seed()
        pretrained, depth = Pretrained(backbone, settings, device), backbone.architecture.depth
        setup = Setup(settings, device, width, depth, classes, styles, clusters, pretrained, unlabelled)
        self.methods = MethodChain(setup)
        self.prepared = PreparedModel(self.model, self.methods.methods)
        self.model.to(device)
        self.methods.to(device)

        groups = self._parameter_groups()
        self.optimizer = build_optimizer(groups, self.methods.own)
        self.base_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._learnt_at_start = {name: tensor.requires_grad for name, tensor in self._tensors().items()}

        # Images whose activations are held at once. It falls when a GPU runs out of memory. A CPU has no such
        # warning, and is faster on chunks that stay in its cache.
        self.chunk_size, self._largest_pass = 2**30, 1
        if (device.type == "cpu" or halvings) and not self.methods.needs_whole_batch:
            self.chunk_size = self.model.images_per_pass
        self.graph_step = None
        if can_use_cuda_graphs(device) and self.methods.replayable and not halvings:
            parameters = [parameter for group in groups for parameter in group["params"]]
            self.graph_step = CudaGraphStep(self.model, parameters, train.epochs * len(self.batches), self.methods.own)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """A group for each learning rate. A parameter whose rate is 0 is frozen."""
        of_methods = {  # a method may keep the ViT as an attribute, which does not make its weights the method's
            name: [parameter for parameter in parameters if parameter not in self.prepared.pretrained]
            for name, parameters in self.methods.parameter_groups().items()
        }
        for name, added in self.prepared.added.items():
            if name in of_methods:
                of_methods[name] = list(dict.fromkeys([*of_methods[name], *added]))
        taken = {self.model.token, *chain(*of_methods.values())}
        backbone = [parameter for parameter in self.model.parameters() if parameter not in taken]
        named = of_methods | {"head": [self.classifier], "backbone": backbone, "cls": [self.model.token]}

        rates, decay = self.settings.learning_rates(), self.settings.train.weight_decay
        for name, parameters in named.items():
            for parameter in parameters:
                parameter.requires_grad_(parameter.requires_grad and rates[name] > 0)
        return [{"name": name, "params": named[name], "lr": rates[name], "weight_decay": decay} for name in named]

    def run_epoch(self) -> dict[str, float]:
        """Train for one more epoch, and return the mean of each loss term."""
        for _ in self.epoch_steps():
            pass
        return self.epoch_losses

    def epoch_steps(self) -> Iterator[None]:
        """Train for one more epoch, and yield after each step."""
        self.epoch += 1
        self._seed()
        self.model.train()
        self.methods.begin_epoch(self.epoch)
        if self.graph_step and self.methods.own:
            self.graph_step.forget()  # a user's hook may read the epoch, and a graph would keep the recorded one
        totals: dict[str, Tensor] = {}
        images = 0
        for step, batch in enumerate(self.batches.epoch(self.epoch), start=(self.epoch - 1) * len(self.batches)):
            factor = rate_factor(self.settings.train, step, len(self.batches))
            for group, rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
                group["lr"] = factor * rate
            self.methods.check_values(step == 0)
            weight = max(1, len(batch.labels))
            for name, value in self.step(batch).items():
                totals[name] = totals.get(name, 0) + value * weight
            images += weight
            yield
        self.epoch_losses = {name: total.item() / images for name, total in totals.items()}  # the epoch's only wait
        if not all(map(math.isfinite, self.epoch_losses.values())):
            raise FloatingPointError(
                f"the loss became NaN or infinite in epoch {self.epoch}; lower train.lr or train.backbone_lr_scale"
            )

    def step(self, batch: Batch) -> dict[str, Tensor]:
        batch = self.methods.batch(batch)
        self._largest_pass = max(1, len(batch.labels))
        # A CUDA graph can record neither the check of a hook's values, nor a way back into the hook that made a batch.
        graph_step = None if self.methods.checks_values or _has_gradients(batch) else self.graph_step
        while True:
            self.optimizer.zero_grad()
            try:
                losses = graph_step(self._accumulate, *batch) if graph_step else self._accumulate(*batch)
                break
            except RuntimeError as error:
                has_graph = graph_step is not None and graph_step.recordable
                divisible = self.chunk_size > 1 and not self.methods.needs_whole_batch
                if not hardware.is_out_of_memory(error) or not (has_graph or divisible):
                    raise
            if graph_step and graph_step.recordable:
                graph_step.give_up_graph()
            else:
                self.chunk_size = math.ceil(min(self.chunk_size, self._largest_pass) / 2)
                log.warning(
                    "Memory is short, so this trial passes %d images at a time, which is slower.", self.chunk_size
                )
            torch.cuda.empty_cache()
        self.optimizer.step()
        return losses

    def _accumulate(self, *tensors: Any) -> dict[str, Tensor]:
        """Leave the gradients of a batch's tensors. A loss that is a mean over images is taken chunk by chunk."""
        size = len(tensors[0])
        separable = size and self.settings.train.objective == "classifier" and self.methods.per_image
        separable = separable and not _has_gradients(tensors)
        stride = math.ceil(size / math.ceil(size / self.chunk_size)) if separable else max(1, size)
        means: dict[str, Tensor] = {}
        for start in range(0, max(1, size), stride):
            chunk = Batch._make(each if each is None else each[start : start + stride] for each in tensors)
            losses, share = self.losses(chunk), len(chunk.labels) / size if size else 1
            if losses["total"].requires_grad:
                (losses["total"] * share).backward()
            for name, value in losses.items():
                means[name] = means.get(name, 0) + value.detach() * share
        return means

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        train, token = self.settings.train, self.model.token[0, 0]
        stock = LeadingTokens(token.expand(len(batch.labels), -1), None, token, token.new_zeros(0, len(token)))
        lead = self.methods.lead(stock, batch)
        if not len(batch.labels):  # there is no source
            features, logits, losses = lead.tokens, None, {}
        else:
            features = self._features(batch.images, lead.tokens, lead.prompts, hooks=self.methods)
            logits, answers = self._logits(features, batch)
            losses = {"cross_entropy": F.cross_entropy(logits, answers, label_smoothing=train.label_smoothing)}
        total = losses.get("cross_entropy", token.new_zeros(()))
        tokens = lead.cls_token, lead.domain_tokens
        step = Step(features, batch.labels, *tokens, batch.domains, self.epoch, logits, batch.images, self._features)
        for name, weight, value in self.methods.losses(step):
            losses[name] = value
            total = total + weight * value
        return losses | {"total": total}

    def _features(self, images: Tensor, *tokens: Tensor | None, hooks: Hooks = NO_HOOKS) -> Tensor:
        area = (images.shape[-1] / self.model.image_size) ** 2  # `chunk_size` counts images of the model's own size
        self._largest_pass = max(self._largest_pass, math.ceil(len(images) * area))
        with hardware.autocast(self.device, self.settings.train.precision):
            return in_chunks(
                partial(self.model, hooks=hooks),
                math.ceil(self.chunk_size / area),
                self.model.normalize(images),
                *tokens,
            )

    def _logits(self, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The logits, and the answers that they should give."""
        train = self.settings.train
        if train.objective == "classifier":
            return features @ self.classifier.T, batch.labels if batch.targets is None else batch.targets
        if batch.targets is not None:
            raise WrongReturnError("A method's `batch` set soft targets. They need `train.objective: classifier`.")
        return episode_logits(features, train.way, train.shot)

    def _seed(self) -> None:
        """Seed the global generators, so that what a method draws depends on the seed and the epoch alone."""
        seed = self.settings.train.seed * 1_000_003 + self.epoch
        torch.manual_seed(seed)
        np.random.seed(divmod(seed, 2**32))
        random.seed(seed)

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint holds. The backbone's tensors that have not changed are left out."""
        return self.prepared.state() | self._other_tensors() | self.prepared.folded()

    def _tensors(self) -> dict[str, Tensor]:
        return self.prepared.tensors() | self._other_tensors()

    def _other_tensors(self) -> dict[str, Tensor]:
        """Those that are no part of the backbone."""
        own = {name: each for name, each in self.methods.state().items() if each not in self.prepared.pretrained}
        return {"classifier": self.classifier} | own

    def plain_model(self) -> ClsViT:
        """The model as it is now, in the form that evaluation and export give it."""
        if not self.prepared.added:
            return self.model
        model, _ = plain_model(self.backbone, self.settings, {name: each.cpu() for name, each in self.state().items()})
        model.halvings = self.model.halvings
        return model.to(self.device)

    def optimizer_state(self) -> dict[str, Tensor]:
        """The optimiser's tensors, and a switch for each parameter that was frozen or unfrozen since the start."""
        tensors = self._tensors()
        switches = {
            name + _LEARNS: torch.tensor(tensor.requires_grad)
            for name, tensor in tensors.items()
            if tensor.requires_grad != self._learnt_at_start.get(name, False)
        }
        return optimizer_tensors(self.optimizer, tensors) | switches

    def save_weights(self, path: Path) -> None:
        write_tensors(path, host_copies(self.state()))

    def save_optimizer(self, path: Path) -> None:
        write_tensors(path, host_copies(self.optimizer_state()))

    def resume(self, epoch: int, weights: Path, optimizer: Path) -> None:
        self.epoch = epoch
        saved, optimizer_state = read_tensors(weights), read_tensors(optimizer)
        tensors = self._tensors()
        for name, tensor in tensors.items():
            if name in saved or not name.startswith("vit."):
                tensor.data = saved[name].to(self.device)  # a buffer may have grown
            if name + _LEARNS in optimizer_state:
                tensor.requires_grad_(bool(optimizer_state.pop(name + _LEARNS)))
        load_optimizer(self.optimizer, tensors | self.methods.state(), optimizer_state)


def _has_gradients(batch: Iterable[Tensor | None]) -> bool:
    """Whether a hook with parameters made the batch."""
    return any(tensor is not None and tensor.requires_grad for tensor in batch)


def restore_model(
    backbone: Backbone, settings: TrialSettings, weights: Path | None
) -> tuple[ClsViT, dict[str, Tensor]]:
    """The model that a training ended with, and its other tensors. Zero epochs leave no file to read."""
    return plain_model(backbone, settings, read_tensors(weights) if weights else {})


# The logits of episodic (ProtoNet) training.


def episode_logits(features: Tensor, way: int, shot: int) -> tuple[Tensor, Tensor]:
    """The queries' logits and classes. `features` are one episode's, class after class, each class's support first."""
    by_class = features.view(way, -1, features.shape[-1])
    prototypes, queries = by_class[:, :shot].mean(1), by_class[:, shot:]
    logits = -(queries.flatten(0, 1)[:, None] - prototypes).square().sum(-1)
    return logits, torch.arange(len(logits), device=features.device) // queries.shape[1]
