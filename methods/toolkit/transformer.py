"""A transformer encoder over each query's sequence with a support set. Its keys are CAML's and CAMeLU's authors'."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_NORM_EPSILON = 1e-6


def _join(query: Tensor, support: Tensor) -> Tensor:
    """[E,Q,1,W] and [E,Q or 1,S,W] -> the sequences [E,Q,1+S,W]."""
    return torch.cat([query, support.expand(*query.shape[:2], -1, -1)], dim=2)


class Block(nn.Module):
    """A pre-norm encoder block over sequences whose first token is the query.

    `asks` and `asking` are attention's queries, since "query" here means the image to classify.
    """

    def __init__(self, width: int, heads: int, mlp_width: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width, eps=_NORM_EPSILON)
        self.self_attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.ln_2 = nn.LayerNorm(width, eps=_NORM_EPSILON)
        hidden, output = nn.Linear(width, mlp_width), nn.Linear(mlp_width, width)
        for layer in (hidden, output):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.normal_(layer.bias, std=1e-6)
        # The authors have a dropout of 0 in the third place, which numbers the second layer 3.
        self.mlp = nn.Sequential(hidden, nn.GELU(), nn.Identity(), output)

    def forward(self, query: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
        """query [E,Q,1,W] and support [E,Q,S,W] -> the same shapes. A shared support may be [E,1,S,W]."""
        weight, bias = self.self_attention.in_proj_weight, self.self_attention.in_proj_bias
        projected = [functional.linear(self.ln_1(tokens), weight, bias) for tokens in (query, support)]
        tokens = _join(query, support)
        if support.shape[1] < query.shape[1]:
            tokens = tokens + self._attend_with_shared_support(projected[0][:, :, 0], projected[1][:, 0])
        else:
            asking, keys, values = map(self._split_heads, _join(*projected).flatten(0, 1).chunk(3, dim=-1))
            attended = functional.scaled_dot_product_attention(asking, keys, values)
            tokens = tokens + self.self_attention.out_proj(attended.transpose(1, 2).reshape(tokens.shape))
        tokens = self._finish(tokens)
        return tokens[:, :, :1], tokens[:, :, 1:]

    def _attend_with_shared_support(self, query: Tensor, support: Tensor) -> Tensor:
        """Projections [E,Q,3W] and [E,S,3W] -> the attention's output [E,Q,1+S,W].

        In each head, a support token's output lies between what it would be without the query, and the query's
        value. So only those two ends go through the output weights, and not every pair.
        """
        query_asks, query_keys, query_values = map(self._split_heads, query.chunk(3, dim=-1))
        asks, keys, values = map(self._split_heads, support.chunk(3, dim=-1))
        scale, output = asks.shape[-1] ** -0.5, self.self_attention.out_proj
        among = scale * asks @ keys.mT  # [E,heads,S,S]
        to_query = (scale * query_keys @ asks.mT - among.logsumexp(dim=-1)[:, :, None]).sigmoid()  # [E,heads,Q,S]
        by_head = output.weight.unflatten(1, (self.self_attention.num_heads, -1))
        ends = [torch.einsum("ehtd,whd->ehtw", end, by_head) for end in (among.softmax(dim=-1) @ values, query_values)]
        supports = torch.einsum("ehqs,ehqw->eqsw", to_query, ends[1]) + output.bias
        supports += torch.einsum("ehqs,ehsw->eqsw", 1 - to_query, ends[0])

        own = torch.cat([(query_asks * query_keys).sum(dim=-1, keepdim=True), query_asks @ keys.mT], dim=-1)
        own = (scale * own).softmax(dim=-1)  # [E,heads,Q,1+S]
        attended = own[..., :1] * query_values + own[..., 1:] @ values
        return _join(output(attended.transpose(1, 2).flatten(2))[:, :, None], supports)

    def query_output(self, query: Tensor, support: Tensor) -> Tensor:
        """What `forward` gives for the query [E,Q,W], without projecting any support token.

        The key weights are moved onto the query, and the value weights are applied after the weighted
        mean. The keys' bias adds one number to all of a query's scores, so the softmax drops it.
        """
        heads = self.self_attention.num_heads
        asks, keys, values = self.self_attention.in_proj_weight.chunk(3)
        ask_bias, _, value_bias = self.self_attention.in_proj_bias.chunk(3)
        normed = self.ln_1(_join(query, support))
        asking = functional.linear(normed[:, :, 0], asks, ask_bias).unflatten(-1, (heads, -1))
        probes = torch.einsum("eqhd,hdw->eqhw", asking * asking.shape[-1] ** -0.5, keys.unflatten(0, (heads, -1)))
        means = (probes @ normed.mT).softmax(dim=-1) @ normed
        attended = torch.einsum("eqhw,hdw->eqhd", means, values.unflatten(0, (heads, -1))).flatten(2) + value_bias
        return self._finish(query[:, :, 0] + self.self_attention.out_proj(attended))

    def _finish(self, tokens: Tensor) -> Tensor:
        return tokens + self.mlp(self.ln_2(tokens))

    def _split_heads(self, tokens: Tensor) -> Tensor:
        """[B,T,W] -> [B,heads,T,W/heads]."""
        return tokens.unflatten(-1, (self.self_attention.num_heads, -1)).transpose(1, 2)

    @torch.no_grad()
    def start_as_similarity(self, features: slice, gain: float) -> None:
        """Make attention begin as the dot product of image features, which takes long to learn."""
        width = self.self_attention.embed_dim
        for projection in self.self_attention.in_proj_weight[: 2 * width].chunk(2):
            projection.zero_()
            projection[features, features].fill_diagonal_(gain)


class SequenceEncoder(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, mlp_width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleDict({f"encoder_layer_{i}": Block(width, heads, mlp_width) for i in range(layers)})
        self.ln = nn.LayerNorm(width, eps=_NORM_EPSILON)

    def forward(self, query: Tensor, support: Tensor) -> Tensor:
        """Tokens of the queries [E,Q,W] and the support [E,S,W] -> each query's output [E,Q,W]."""
        query, support = query[:, :, None], support[:, None]
        blocks: list[Any] = list(self.layers.values())
        for block in blocks[:-1]:
            query, support = block(query, support)
        return self.ln(blocks[-1].query_output(query, support))

    def every_output(self, query: Tensor, support: Tensor) -> Tensor:
        """The same tokens -> each sequence's outputs [E,Q,1+S,W], the query's first."""
        query, support = query[:, :, None], support[:, None]
        for block in self.layers.values():
            query, support = block(query, support)
        return self.ln(torch.cat([query, support], dim=2))
