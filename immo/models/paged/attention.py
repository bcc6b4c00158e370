"""Attention of rows whose tokens are packed end to end, over the slots that each row names."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Paging:
    """Where one forward pass writes and reads its states.

    table_RW: each row's slots by position. starts: where each row's tokens begin among the N, and then N.
    longest: the most tokens that one row has in this pass.
    """

    states: list[Tensor]
    table_RW: Tensor
    starts: Tensor
    positions_N: Tensor
    slots_N: Tensor
    longest: int

    def attend(self, layer: int, query_1HND: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All states are written before any is read, so rows can share a prefix within one pass."""
        keys_SHD, values_SHD = self.states[2 * layer], self.states[2 * layer + 1]
        keys_SHD.index_copy_(0, self.slots_N, key[0].transpose(0, 1))
        values_SHD.index_copy_(0, self.slots_N, value[0].transpose(0, 1))
        query_NHD = query_1HND[0].transpose(0, 1).contiguous()
        attended_NHD: Tensor = paged_attention(
            query_NHD, keys_SHD, values_SHD, self.table_RW, self.starts, self.positions_N, self.longest, scale
        )
        return attended_NHD[None]


@torch.library.custom_op("immo::paged_attention", mutates_args=())
def paged_attention(
    query_NHD: Tensor,
    keys_SHD: Tensor,
    values_SHD: Tensor,
    table_RW: Tensor,
    starts: Tensor,
    positions_N: Tensor,
    longest: int,
    scale: float,
) -> Tensor:
    """Off a GPU, the states are copied out of the pool: that is slow, and is what the kernel is tested by."""
    if query_NHD.is_cuda:
        from immo.models.paged.kernel import launch

        return launch(query_NHD, keys_SHD, values_SHD, table_RW, starts, positions_N, longest, scale)
    tokens_RQ = torch.minimum(starts[:-1, None] + torch.arange(longest), starts[1:, None] - 1)
    table_RW = table_RW[:, : int(positions_N.max()) + 1]
    visible_RQW = torch.arange(table_RW.shape[1]) <= positions_N[tokens_RQ][..., None]
    query, keys, values = (
        part.transpose(1, 2) for part in (query_NHD[tokens_RQ], keys_SHD[table_RW], values_SHD[table_RW])
    )
    attended_RHQD = torch.nn.functional.scaled_dot_product_attention(
        query, keys, values, attn_mask=visible_RQW[:, None], scale=scale, enable_gqa=True
    )
    return torch.empty_like(query_NHD).index_put_((tokens_RQ,), attended_RHQD.transpose(1, 2))


@paged_attention.register_fake
def _shape(query_NHD: Tensor, *_: object) -> Tensor:
    return torch.empty_like(query_NHD)
