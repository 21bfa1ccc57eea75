"""Episodes per second of batched finetuning against a plain loop over episodes, interleaved, in fp32.

`plain` uses a timm model as it comes, which computes weight gradients that no optimiser applies. `frozen` is the
same loop by someone who remembers to switch those off.

python benchmarks/finetuning.py DATASET [--image-size 112]
"""

import argparse
import time
from statistics import median

import numpy as np
import torch
from torch.nn import functional as F

import cdcls
from cdcls import hardware
from cdcls.adapt import make_head
from cdcls.data import DataSpec, evaluation_pixels, open_dataset
from cdcls.fewshot import Evaluator, Pool
from cdcls.settings import AdaptSettings, EvaluationSettings, FeatureSettings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--model", default="facebook/dinov2-small")
parser.add_argument("--image-size", type=int, default=112)
parser.add_argument("--token-episodes", type=int, default=6, help="at 1-shot; 5-shot gets a third as many")
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()

encoder, dataset = (
    cdcls.load(arguments.model, image_size=arguments.image_size),
    open_dataset(DataSpec(path=arguments.data)),
)
pool, evaluator, device = (
    Pool(dataset, np.arange(len(dataset))).thinned(30, 0),
    Evaluator(encoder),
    encoder.module.device,
)
features, pixels = (
    evaluator.features(pool, FeatureSettings()).pieces[0],
    evaluation_pixels(dataset, arguments.image_size),
)
stock = encoder.module.as_backbone().build(arguments.image_size).to(device)  # timm's own module and forward pass
start = stock.cls_token.detach().clone()


def plain(evaluation, adapt, weight_gradients=True):
    stock.requires_grad_(weight_gradients).cls_token.requires_grad_()
    shot, outcomes = evaluation.shots[0], []
    labels = torch.arange(5, device=device).repeat_interleave(shot)
    trains_tokens = make_head(adapt).trains_tokens
    embed = stock if trains_tokens else torch.nn.Identity()
    for rows in zip(*pool.episodes(evaluation, shot), strict=True):
        if trains_tokens:
            support, query = (encoder.module.prepare(pixels[pool.rows[each.ravel()]]) for each in rows)
        else:
            support, query = (features[each.ravel()] for each in rows)
        stock.cls_token.data.copy_(start)
        x = F.normalize(embed(support))
        head = F.normalize(x.view(5, shot, -1).mean(1)).detach().requires_grad_()
        optimizers = [torch.optim.SGD([head], adapt.lr, momentum=0.9)]
        optimizers += [torch.optim.Adam([stock.cls_token], adapt.cls_lr)] if trains_tokens else []
        for step in range(adapt.steps):
            x = F.normalize(embed(support)) if step and trains_tokens else x
            F.cross_entropy(10 * x @ head.T, labels).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if trains_tokens:
                stock.zero_grad()
        with torch.no_grad():
            outcomes.append((embed(query) @ head.T).argmax(1).view(5, -1).cpu().numpy() == np.arange(5)[:, None])
    return np.array(outcomes)


def frozen(evaluation, adapt):
    return plain(evaluation, adapt, weight_gradients=False)


def ours(evaluation, adapt):
    return evaluator.outcomes(pool, evaluation, adapt)[evaluation.shots[0]]


print(f"{hardware.describe(device)}, {torch.get_num_threads()} threads, {arguments.image_size} px")
few = arguments.token_episodes
for mode, shot, episodes in [("fix", 1, 500), ("fix", 5, 500), ("train", 1, few), ("train", 5, few // 3)]:
    evaluation, adapt = EvaluationSettings(shots=shot, episodes=episodes), AdaptSettings(method="finetune", cls=mode)
    rates, results = {method: [] for method in ([plain, frozen, ours] if mode == "train" else [plain, ours])}, {}
    for method in [*rates] * arguments.rounds:
        started = time.perf_counter()
        results[method] = method(evaluation, adapt)
        rates[method].append(episodes / (time.perf_counter() - started))
    speeds = {method.__name__: median(values) for method, values in rates.items()}
    fast = speeds.pop("ours")
    listed = f"ours {fast:.3g}/s, " + ", ".join(
        f"{fast / rate:.2f}× {name} ({rate:.3g}/s)" for name, rate in speeds.items()
    )
    print(f"{mode}, {shot}-shot: {listed}; {(results[plain] == results[ours]).mean():.2%} agree", flush=True)
