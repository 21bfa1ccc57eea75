"""Gathering each episode's features from a pool's. Wide ones are projected to a few dimensions without loss."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

SMALL_POOL = 4096  # images, for which a copy of the features and a table of all their products fit in memory


class PoolFeatures:
    """The concatenation of `pieces`, each (N, D). It is formed only for a small pool."""

    def __init__(self, pieces: Sequence[Tensor]) -> None:
        self.pieces, self.device = pieces, pieces[0].device
        self._is_small = len(pieces[0]) <= SMALL_POOL
        self.width = sum(piece.shape[1] for piece in pieces)

    def of(self, rows: Tensor) -> Tensor:
        """(E, A) → (E, A, width)"""
        if self._is_small or len(self.pieces) == 1:
            return _gather(self._whole, rows)
        return torch.cat([_gather(piece, rows) for piece in self.pieces], dim=2)

    def numbers_per_image(self, shots: int) -> int:
        """How many numbers `coordinates` holds at once for each image of an episode with so many support images."""
        return 4 * shots if self._is_small else 4 * shots + self.pieces[0].shape[1]

    def coordinates(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Rows (E, S) and (E, Q) → (E, S, S + 1) and (E, Q, S + 1).

        S coordinates span the support, and the last is how far a query lies outside. That keeps every length, and
        every product with a support image, so wide features cost a geometric head no more than narrow ones.
        """
        shots = support.shape[1]
        among, across = self._products(support, torch.cat([support, query], 1)).split([shots, query.shape[1]], 2)
        # With a margin above the rounding errors, a support that has copies of an image can be factored too.
        margin = 4 * shots * torch.finfo(among.dtype).eps * self._squares[support].amax(1, keepdim=True)
        spanning = torch.linalg.cholesky_ex(among + torch.diag_embed(margin.expand(-1, shots))).L
        inside = torch.linalg.solve_triangular(spanning, across, upper=False).mT
        outside = (self._squares[query] - inside.square().sum(2)).clamp_min(0).sqrt()
        return F.pad(spanning, (0, 1)), torch.cat([inside, outside[..., None]], 2)

    @cached_property
    def _whole(self) -> Tensor:
        return torch.cat(list(self.pieces), dim=1) if len(self.pieces) > 1 else self.pieces[0]

    @cached_property
    def _squares(self) -> Tensor:
        return torch.stack([torch.linalg.vector_norm(piece, dim=1) for piece in self.pieces]).square().sum(0)

    @cached_property
    def _table(self) -> Tensor:
        table = self._squares.new_zeros(len(self._squares), len(self._squares))
        for piece in self.pieces:
            table.addmm_(piece, piece.T)
        return table

    def _products(self, some: Tensor, others: Tensor) -> Tensor:
        """Rows (E, A) and (E, B) → (E, A, B)."""
        if self._is_small:
            return self._table[some[:, :, None], others[:, None]]
        products = self._squares.new_zeros(*some.shape, others.shape[1])
        for piece in self.pieces:
            products.baddbmm_(_gather(piece, some), _gather(piece, others).mT)
        return products


def _gather(piece: Tensor, rows: Tensor) -> Tensor:
    return piece.index_select(0, rows.flatten()).view(*rows.shape, -1)
