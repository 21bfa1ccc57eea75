import csv

import numpy as np
import pytest
import torch

from cdcls.analysis import channel_cka, low_pass, similarity_maps
from cdcls.model import load_model
from tests.toys import cli, timm_vit


def test_cka_equals_normalised_hsic_with_channels_as_examples():
    x, y = torch.randn(2, 30, 8, generator=torch.Generator().manual_seed(0)).double()
    centring = torch.eye(8).double() - 1 / 8

    def hsic(a, b):
        return torch.trace(a.T @ a @ centring @ b.T @ b @ centring)

    assert channel_cka(x, y) == pytest.approx(hsic(x, y) / (hsic(x, x) * hsic(y, y)).sqrt())
    assert channel_cka(x, y[torch.randperm(30)]) == pytest.approx(channel_cka(x, y))
    assert channel_cka(x, 3 * x + 1) == pytest.approx(1)
    assert channel_cka(torch.tensor([[1.0, -1, 0, 0]]), torch.tensor([[0.0, 0, 1, -1]])) == 0


def test_the_low_pass_filter_keeps_slow_waves_and_removes_fast_ones():
    phase = torch.arange(32) * 2 * torch.pi / 32
    slow, fast = torch.cos(2 * phase).expand(32, 32), torch.cos(9 * phase)[:, None].expand(32, 32)
    torch.testing.assert_close(low_pass(1 + slow + fast, 0.2), 1 + slow)
    torch.testing.assert_close(low_pass(1 + slow + fast, 0), torch.ones(32, 32))
    torch.testing.assert_close(low_pass(noise := torch.rand(32, 32), 1), noise)


def test_a_patch_is_most_similar_to_its_own_embedding(toys):
    images = torch.randn(1, 3, 16, 16)
    grid = similarity_maps(load_model(toys.backbone).model(), images, timm_vit()[0].patch_embed(images)[0, 6])[0]
    assert grid[1, 2] == pytest.approx(1) and grid.argmax() == 6


@pytest.mark.slow
def test_analyze_compares_models_and_uses_an_exports_domain_tokens(toys, searched, tmp_path):
    cli("export", searched.folder, "--trial", 1, "--out", tmp_path / "paper")
    cli("analyze", tmp_path / "paper", toys.backbone, "--source", toys.source, "--data", toys.near, "--out", tmp_path)
    similarity, maps, sweep = (
        list(csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines()))
        for name in ("similarity", "maps", "frequency")
    )
    assert [row["model"] for row in similarity] == ["paper", "backbone"]
    assert {(row["model"], row["data"]) for row in maps if row["token"] == "domain"} == {("paper", "source")}
    assert np.allclose([float(row["above_top_50"]) for row in sweep if row["radius"] == "1.0"], 0.5)
    assert (tmp_path / "maps.pdf").read_bytes().startswith(b"%PDF")
