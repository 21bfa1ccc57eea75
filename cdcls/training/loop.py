"""Source training, one epoch at a time. It knows no method by name."""

import math
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cdcls import hardware
from cdcls.methods.base import Batch, LeadingTokens, Setup, Step
from cdcls.model import Backbone, ClsViT, build_model, in_chunks, random_tokens, read_tensors, write_tensors
from cdcls.settings import TrialSettings
from cdcls.training.batches import Batches, Source
from cdcls.training.combined import MethodChain
from cdcls.training.cuda_graph import CudaGraphStep, can_use_cuda_graphs
from cdcls.training.objectives import episode_logits
from cdcls.training.schedule import rate_factor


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
        self.settings, self.device, self.epoch = settings, device, 0
        self.epoch_losses: dict[str, float] = {}
        train, width = settings.train, backbone.architecture.width
        classes, styles = len(source.dataset.classes), 1 + len(source.styles)
        self.batches = Batches(source, train, settings.backbone.image_size, device)
        self.epoch_images = len(source.dataset) * styles

        self.model: ClsViT = build_model(backbone, settings).to(device)
        self.model.halvings = halvings
        head_std = 1 / math.sqrt(3 * width)  # that of nn.Linear
        self.classifier = nn.Parameter(random_tokens(classes, width, head_std, train.seed, "head").to(device))
        self._seed()
        self.methods = MethodChain(
            Setup(settings, device, width, backbone.architecture.depth, classes, styles, clusters)
        )

        self.rates = settings.learning_rates()
        groups = self.methods.parameter_groups() | {
            "head": [self.classifier],
            "backbone": [parameter for parameter in self.model.parameters() if parameter is not self.model.token],
            "cls": [self.model.token],
        }
        for name, parameters in groups.items():
            for parameter in parameters:
                parameter.requires_grad_(self.rates[name] > 0)
        self.optimizer = torch.optim.AdamW(
            [{"params": parameters, "lr": self.rates[name], "name": name} for name, parameters in groups.items()],
            weight_decay=train.weight_decay,
            fused=True,
        )

        # Images whose activations are held at once. It falls when a GPU runs out of memory. A CPU has no such
        # warning, and is faster on chunks that stay in its cache.
        self.chunk_size = 2**30
        if (device.type == "cpu" or halvings) and not self.methods.needs_whole_batch:
            self.chunk_size = self.model.images_per_pass
        self.graph_step = None
        if can_use_cuda_graphs(device) and self.methods.replayable and not halvings:
            parameters = [parameter for group in groups.values() for parameter in group]
            self.graph_step = CudaGraphStep(self.model, parameters, train.epochs * len(self.batches))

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
        totals: dict[str, Tensor] = {}
        images = 0
        for step, batch in enumerate(self.batches.epoch(self.epoch), start=(self.epoch - 1) * len(self.batches)):
            factor = rate_factor(self.settings.train, step, len(self.batches))
            for group in self.optimizer.param_groups:
                group["lr"] = factor * self.rates[group["name"]]
            self.methods.check_values(step == 0 and self.graph_step is None)  # a CUDA graph cannot record the check
            for name, value in self.step(batch).items():
                totals[name] = totals.get(name, 0) + value * len(batch.labels)
            images += len(batch.labels)
            yield
        self.epoch_losses = {name: total.item() / images for name, total in totals.items()}  # the epoch's only wait
        if not all(map(math.isfinite, self.epoch_losses.values())):
            raise FloatingPointError(f"the loss became NaN or infinite in epoch {self.epoch}")

    def step(self, batch: Batch) -> dict[str, Tensor]:
        batch = self.methods.batch(batch)
        while True:
            self.optimizer.zero_grad()
            try:
                losses = self.graph_step(self._accumulate, *batch) if self.graph_step else self._accumulate(*batch)
                break
            except RuntimeError as error:
                divisible = self.chunk_size > 1 and not self.methods.needs_whole_batch
                if not hardware.is_out_of_memory(error) or not (self.graph_step or divisible):
                    raise
            if self.graph_step:  # its graph holds memory
                self.graph_step = None
            else:
                self.chunk_size = math.ceil(min(self.chunk_size, len(batch.labels)) / 2)
            torch.cuda.empty_cache()
        self.optimizer.step()
        return losses

    def _accumulate(self, *tensors: Any) -> dict[str, Tensor]:
        """Leave the gradients of a batch's tensors. A loss that is a mean over images is taken chunk by chunk."""
        size = len(tensors[0])
        separable = self.settings.train.objective == "classifier" and self.methods.per_image
        stride = math.ceil(size / math.ceil(size / self.chunk_size)) if separable else size
        means: dict[str, Tensor] = {}
        for start in range(0, size, stride):
            chunk = Batch._make(each if each is None else each[start : start + stride] for each in tensors)
            losses, share = self.losses(chunk), len(chunk.labels) / size
            if losses["total"].requires_grad:
                (losses["total"] * share).backward()
            for name, value in losses.items():
                means[name] = means.get(name, 0) + value.detach() * share
        return means

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        train, token = self.settings.train, self.model.token[0, 0]
        stock = LeadingTokens(token.expand(len(batch.labels), -1), None, token, token.new_zeros(0, len(token)))
        lead = self.methods.lead(stock, batch)
        with hardware.autocast(self.device, train.precision):
            forward, images = partial(self.model, hooks=self.methods), self.model.normalize(batch.images)
            features = in_chunks(forward, self.chunk_size, images, lead.tokens, lead.prompts)

        if train.objective == "classifier":
            logits, answers = features @ self.classifier.T, batch.labels
        else:
            logits, answers = episode_logits(features, train.way, train.shot)
        total = F.cross_entropy(logits, answers, label_smoothing=train.label_smoothing)
        losses = {"cross_entropy": total}
        step = Step(features, batch.labels, lead.cls_token, lead.domain_tokens, batch.domains, self.epoch, logits)
        for name, weight, value in self.methods.losses(step):
            losses[name] = value
            total = total + weight * value
        return losses | {"total": total}

    def _seed(self) -> None:
        """Seed the global generators, so that what a method draws depends on the seed and the epoch alone."""
        seed = self.settings.train.seed * 1_000_003 + self.epoch
        torch.manual_seed(seed)
        np.random.seed(divmod(seed, 2**32))
        random.seed(seed)

    def state(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters()) | {"classifier": self.classifier} | self.methods.state()

    def optimizer_state(self) -> dict[str, Tensor]:
        states = {name: self.optimizer.state.get(tensor, {}) for name, tensor in self.state().items()}
        return {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}

    def save_weights(self, path: Path) -> None:
        write_tensors(path, self.state())

    def save_optimizer(self, path: Path) -> None:
        write_tensors(path, self.optimizer_state())

    def resume(self, epoch: int, weights: Path, optimizer: Path) -> None:
        self.epoch = epoch
        state, saved = self.state(), read_tensors(weights)
        for name, tensor in state.items():
            tensor.data = saved[name].to(self.device)  # a buffer may have grown
        for key, value in read_tensors(optimizer).items():
            name, _, moment = key.rpartition("/")
            self.optimizer.state[state[name]][moment] = value.to(self.device)


def restore_model(
    backbone: Backbone, settings: TrialSettings, weights: Path | None
) -> tuple[ClsViT, dict[str, Tensor]]:
    """The model that a training ended with, and its other tensors. Zero epochs leave no file to read."""
    model = build_model(backbone, settings)
    tensors = read_tensors(weights) if weights else {}
    if tensors:
        model.load_state_dict({key: tensors.pop(key) for key in model.state_dict()})
    return model, tensors
