"""CD-CLS as a competent user writes it: stock timm, and torchvision's transforms in a DataLoader."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets.folder import default_loader

NORMALIZE = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


class Images(torch.utils.data.Dataset):
    def __init__(self, paths, labels, steps):
        self.paths, self.labels, self.transform = paths, labels, transforms.Compose([*steps, *NORMALIZE])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(default_loader(self.paths[index])), self.labels[index]


def training_loader(paths, labels, size, batch_size, workers):
    steps = [
        transforms.RandomResizedCrop(size),
        transforms.ColorJitter(0.4, 0.4, 0.4),
        transforms.RandomHorizontalFlip(),
    ]
    return _loader(Images(paths, labels, steps), batch_size, workers, shuffle=True)


def evaluation_loader(paths, labels, size, workers):
    steps = [transforms.Resize([int(1.15 * size)] * 2), transforms.CenterCrop(size)]
    return _loader(Images(paths, labels, steps), 128, workers, shuffle=False)


def _loader(images, batch_size, workers, shuffle):
    pinned = torch.cuda.is_available()
    return DataLoader(
        images, batch_size, shuffle, num_workers=workers, persistent_workers=workers > 0, pin_memory=pinned
    )


class Model(nn.Module):
    """`settings` are only read for their values. `token_of_class` says which domain token each class gets."""

    def __init__(self, vit, settings, token_of_class):
        super().__init__()
        torch.manual_seed(settings.train.seed)
        self.vit, self.block, self.orth_weight = vit, settings.cls.block, settings.domains.orth_weight
        nn.init.normal_(vit.cls_token.requires_grad_(False), std=settings.cls.init_std)
        self.register_buffer("token_of_class", torch.tensor(token_of_class))
        tokens = torch.randn(max(token_of_class) + 1, vit.embed_dim)
        self.domain_tokens = nn.Parameter(settings.domains.init_std * tokens)
        self.head = nn.Linear(vit.embed_dim, len(token_of_class), bias=False)

    def forward(self, images, labels=None):
        vit = self.vit
        x = vit.blocks[: self.block - 1](vit.patch_embed(images) + vit.pos_embed[:, 1:])
        token = (vit.cls_token + vit.pos_embed[:, :1]).expand(len(x), -1, -1)
        if labels is not None:
            token = token + self.domain_tokens[self.token_of_class[labels], None]
        return vit.norm(vit.blocks[self.block - 1 :](torch.cat([token, x], dim=1)))[:, 0]

    def loss(self, images, labels):
        orthogonality = F.cosine_similarity(self.vit.cls_token[0], self.domain_tokens).abs().mean()
        return F.cross_entropy(self.head(self(images, labels)), labels) + self.orth_weight * orthogonality


def optimizer_for(model, settings):
    rates = settings.learning_rates()
    groups = {"head": model.head.parameters(), "backbone": model.vit.parameters(), "domains": [model.domain_tokens]}
    return torch.optim.AdamW([{"params": parameters, "lr": rates[name]} for name, parameters in groups.items()])


def train_epoch(model, optimizer, loader, device, precision="fp32"):
    total = 0
    for batch in loader:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            loss = model.loss(*(tensor.to(device, non_blocking=True) for tensor in batch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    return total.item() / len(loader)


@torch.inference_mode()
def embed(model, loader, device, precision="fp32"):
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
        return torch.cat([model(images.to(device, non_blocking=True)) for images, _ in loader]).cpu()


def accuracy(features, episodes):
    """Nearest prototype, one episode at a time, on features that were computed once."""
    right = []
    for support, query in zip(*episodes, strict=True):
        distances = torch.cdist(features[query.ravel()], features[torch.from_numpy(support)].mean(1))
        right.append(distances.argmin(1).view(query.shape).numpy() == np.arange(len(query))[:, None])
    return 100 * float(np.mean(right))
