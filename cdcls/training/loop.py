"""Source training, one epoch at a time."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cdcls import hardware
from cdcls.fewshot.finetune import orthogonality
from cdcls.model import Backbone, ClsViT, build_model, in_chunks, random_tokens, read_tensors, write_tensors
from cdcls.settings import TrialSettings
from cdcls.training.batches import Batch, Batches, Source
from cdcls.training.objectives import Step, import_term, prototypical_loss
from cdcls.training.replay import Replayer, can_replay


class Trainer:
    def __init__(
        self,
        backbone: Backbone,
        settings: TrialSettings,
        source: Source,
        device: torch.device,
        clusters: list[int] | None = None,
    ) -> None:
        self.settings, self.device, self.epoch = settings, device, 0
        train, domains, width = settings.train, settings.domains, backbone.architecture.width
        self.batches = Batches(source, train, settings.backbone.image_size, device)
        self.terms = {name: import_term(name, term) for name, term in settings.losses.items() if term.weight}
        self.epoch_images = len(source.dataset) * (1 + len(source.styles))
        # Images whose activations are held at once. It falls when a GPU runs out of memory. A CPU has no such
        # warning, and is faster on chunks that stay in its cache.
        self.chunk_size = 2**30

        self.classes, styles = len(source.dataset.classes), 1 + len(source.styles)
        count = self.classes if domains.count == "classes" else domains.count
        self.token_of_class = torch.tensor(clusters or [c % max(count, 1) for c in range(self.classes)], device=device)
        if count:
            count = {"style": styles, "style_and_class": styles * self.classes}.get(domains.assign, count)
        self.model: ClsViT = build_model(backbone, settings).to(device)
        self.domain_tokens = nn.Parameter(
            random_tokens(count, width, domains.init_std, train.seed, "domains").to(device)
        )
        if device.type == "cpu":
            self.chunk_size = self.model.images_per_pass
        head_std = 1 / math.sqrt(3 * width)  # that of nn.Linear
        self.classifier = nn.Parameter(random_tokens(self.classes, width, head_std, train.seed, "head").to(device))

        groups = {
            "head": [self.classifier],
            "backbone": [parameter for parameter in self.model.parameters() if parameter is not self.model.token],
            "cls": [self.model.token],
            "domains": [self.domain_tokens],
        }
        rates = settings.learning_rates()
        for group, parameters in groups.items():
            for parameter in parameters:
                parameter.requires_grad_(rates[group] > 0)
        self.optimizer = torch.optim.AdamW(
            [{"params": groups[group], "lr": rate, "name": group} for group, rate in rates.items()],
            weight_decay=train.weight_decay,
            fused=True,
        )
        self.replayer = None
        if can_replay(device) and not self.terms:  # a user's term may do anything
            steps = train.epochs * self.epoch_images // train.batch_size
            self.replayer = Replayer(self.model, self._parameters().values(), steps)

    def run_epoch(self) -> dict[str, float]:
        """Train for one more epoch, and return the mean of each loss term."""
        self.epoch += 1
        seed = self.settings.train.seed * 1_000_003 + self.epoch
        torch.manual_seed(seed)  # for redrawn tokens, random assignment and users' terms
        totals: dict[str, Tensor] = {}
        images = 0
        for batch in self.batches.epoch(self.epoch):
            for name, value in self.step(batch).items():
                totals[name] = totals.get(name, 0) + value * len(batch.labels)
            images += len(batch.labels)
        means = {name: total.item() / images for name, total in totals.items()}  # the epoch's only wait
        if not all(map(math.isfinite, means.values())):
            raise FloatingPointError(f"the loss became NaN or infinite in epoch {self.epoch}")
        return means

    def step(self, batch: Batch) -> dict[str, Tensor]:
        domains, cls = self._domains(batch), self.settings.cls
        redrawn = torch.randn_like(self.model.token[0, 0]) * cls.init_std if cls.redraw else None
        inputs = batch.images, batch.labels, domains, redrawn
        while True:
            self.optimizer.zero_grad()
            try:
                losses = self.replayer(self._accumulate, *inputs) if self.replayer else self._accumulate(*inputs)
                break
            except RuntimeError as error:
                if not hardware.is_out_of_memory(error) or self.chunk_size == 1:
                    raise
            if self.replayer:  # its graph holds memory
                self.replayer = None
            else:
                self.chunk_size = math.ceil(min(self.chunk_size, len(batch.labels)) / 2)
            torch.cuda.empty_cache()
        self.optimizer.step()
        return losses

    def _accumulate(
        self, images: Tensor, labels: Tensor, domains: Tensor | None, redrawn: Tensor | None
    ) -> dict[str, Tensor]:
        """Leave the whole batch's gradients. A loss that is a mean over images is taken chunk by chunk."""
        size, cls_token = len(labels), self.model.token[0, 0] if redrawn is None else redrawn
        separable = self.settings.train.objective == "classifier" and not self.terms
        stride = math.ceil(size / math.ceil(size / self.chunk_size)) if separable else size
        means: dict[str, Tensor] = {}
        for rows in (slice(start, start + stride) for start in range(0, size, stride)):
            share = len(labels[rows]) / size
            losses = self.losses(images[rows], labels[rows], cls_token, None if domains is None else domains[rows])
            if losses["total"].requires_grad:
                (losses["total"] * share).backward()
            for name, value in losses.items():
                means[name] = means.get(name, 0) + value.detach() * share
        return means

    def losses(self, images: Tensor, labels: Tensor, cls_token: Tensor, domains: Tensor | None) -> dict[str, Tensor]:
        settings, train = self.settings, self.settings.train
        tokens, prompts = cls_token.expand(len(labels), -1), None
        if domains is not None and settings.domains.combine == "add":
            tokens = tokens + F.embedding(domains, self.domain_tokens)
        elif domains is not None:
            prompts = F.embedding(domains, self.domain_tokens)

        with hardware.autocast(self.device, train.precision):
            features = in_chunks(self.model, self.chunk_size, self.model.normalize(images), tokens, prompts)

        if train.objective == "classifier":
            losses = {"cross_entropy": F.cross_entropy(features @ self.classifier.T, labels)}
        else:
            losses = {"cross_entropy": prototypical_loss(features, train.way, train.shot)}
        total = losses["cross_entropy"]
        if domains is not None:
            losses["orthogonality"] = orthogonality(cls_token, self.domain_tokens)
            total = total + settings.domains.orth_weight * losses["orthogonality"]
        for name, term in self.terms.items():
            value = term(Step(features, labels, cls_token, self.domain_tokens, domains, self.epoch))
            losses[f"own/{name}"] = value
            total = total + settings.losses[name].weight * value
        return losses | {"total": total}

    def _domains(self, batch: Batch) -> Tensor | None:
        if not len(self.domain_tokens):
            return None
        match self.settings.domains.assign:
            case "cluster":
                return self.token_of_class[batch.labels]
            case "random":
                return torch.randint_like(batch.labels, len(self.domain_tokens))
            case "style":
                return batch.styles
            case "style_and_class":
                return batch.styles * self.classes + batch.labels

    def _parameters(self) -> dict[str, nn.Parameter]:
        own = {"domain_tokens": self.domain_tokens, "classifier": self.classifier}
        return dict(self.model.named_parameters()) | own

    def save_weights(self, path: Path) -> None:
        by_class = len(self.domain_tokens) and self.settings.domains.assign == "cluster"
        write_tensors(path, self._parameters() | ({"token_of_class": self.token_of_class} if by_class else {}))

    def save_optimizer(self, path: Path) -> None:
        states = {name: self.optimizer.state.get(parameter, {}) for name, parameter in self._parameters().items()}
        write_tensors(path, {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()})

    def resume(self, epoch: int, weights: Path, optimizer: Path) -> None:
        self.epoch = epoch
        parameters, tensors = self._parameters(), read_tensors(weights)
        for name, parameter in parameters.items():
            parameter.data.copy_(tensors[name])
        for key, value in read_tensors(optimizer).items():
            name, _, moment = key.partition("/")
            self.optimizer.state[parameters[name]][moment] = value.to(self.device)


def restore_model(
    backbone: Backbone, settings: TrialSettings, weights: Path | None
) -> tuple[ClsViT, dict[str, Tensor]]:
    """The model that a training ended with, and its other tensors. Zero epochs leave no file to read."""
    model = build_model(backbone, settings)
    tensors = read_tensors(weights) if weights else {}
    if tensors:
        model.load_state_dict({key: tensors.pop(key) for key in model.state_dict()})
    return model, tensors
