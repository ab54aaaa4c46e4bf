"""CAML's and CAMeLU's transformer. Parameters have the authors' names, so their state dicts load."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_NORM_EPSILON = 1e-6


def elmes_table(ways: int, width: int) -> Tensor:
    """[ways,width]: unit vectors in a random orientation, every pair with cosine -1/(ways-1)."""
    basis = torch.linalg.qr(torch.randn(width, ways)).Q
    return (basis @ (torch.eye(ways) - 1 / ways)).T.contiguous() * math.sqrt(ways / (ways - 1))


class Block(nn.Module):
    """A pre-norm encoder block over sequences whose first token is the query."""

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

    def forward(self, query: Tensor, support: Tensor, last: bool) -> tuple[Tensor, Tensor]:
        """query [E,Q,1,W] and support [E,Q,S,W] -> the same shapes.

        The support may be [E,1,S,W] while all sequences still share it. The last block leaves it as it
        is, because only the query's token is read afterwards.
        """
        shape = (*query.shape[:2], -1, -1)
        width = query.shape[-1]
        weight, bias = self.self_attention.in_proj_weight, self.self_attention.in_proj_bias
        skipped = width if last else 0
        from_query = functional.linear(self.ln_1(query), weight, bias)
        from_support = functional.linear(self.ln_1(support), weight[skipped:], bias[skipped:]).expand(shape)
        projected = torch.cat([from_query[..., skipped:], from_support], dim=2)
        asking = (from_query if last else projected)[..., :width]
        keys, values = map(self._split_heads, projected[..., -2 * width :].chunk(2, dim=-1))
        attended = functional.scaled_dot_product_attention(self._split_heads(asking), keys, values)
        tokens = query if last else torch.cat([query, support.expand(shape)], dim=2)
        tokens = tokens + self.self_attention.out_proj(attended.transpose(1, 2).reshape(tokens.shape))
        tokens = tokens + self.mlp(self.ln_2(tokens))
        return tokens[:, :, :1], support if last else tokens[:, :, 1:]

    def _split_heads(self, tokens: Tensor) -> Tensor:
        """[E,Q,T,W] -> [E*Q,heads,T,W/heads]."""
        return tokens.flatten(0, 1).unflatten(-1, (self.self_attention.num_heads, -1)).transpose(1, 2)

    @torch.no_grad()
    def start_as_similarity(self, features: slice, gain: float) -> None:
        """Make attention begin as the dot product of image features, which takes long to learn."""
        width = self.self_attention.embed_dim
        for projection in self.self_attention.in_proj_weight[: 2 * width].chunk(2):
            projection.zero_()
            projection[features, features].fill_diagonal_(gain)


class Encoder(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, mlp_width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleDict({f"encoder_layer_{i}": Block(width, heads, mlp_width) for i in range(layers)})
        self.ln = nn.LayerNorm(width, eps=_NORM_EPSILON)

    def forward(self, query: Tensor, support: Tensor) -> Tensor:
        """Tokens of the queries [E,Q,W] and the support [E,S,W] -> each query's output [E,Q,W]."""
        query, support = query[:, :, None], support[:, None]
        for depth, block in enumerate(self.layers.values(), start=1):
            query, support = block(query, support, depth == len(self.layers))
        return self.ln(query[:, :, 0])

    def every_output(self, query: Tensor, support: Tensor) -> Tensor:
        """The same tokens -> each sequence's outputs [E,Q,1+S,W], the query's first."""
        query, support = query[:, :, None], support[:, None]
        for block in self.layers.values():
            query, support = block(query, support, False)
        return self.ln(torch.cat([query, support], dim=2))


class ContextTransformer(nn.Module):
    """Classifies each query from its own sequence: the query and the labelled support, without positions."""

    feature_mean: Tensor | None

    def __init__(
        self,
        *,
        ways: int,
        feature_width: int,
        label_width: int,
        layers: int,
        heads: int,
        mlp_width: int,
        elmes: bool,
        label_first: bool,
        standardise: bool,
        attention_gain: float,
        label_gain: float,
    ) -> None:
        super().__init__()
        self.label_first = label_first
        codes = nn.init.kaiming_uniform_(torch.empty(ways + 1, label_width), a=math.sqrt(5))
        if elmes:
            codes[:ways] = elmes_table(ways, label_width)
        if label_gain:
            codes = functional.normalize(codes, dim=1) * label_gain * math.sqrt(label_width)
        self.label_elmes = nn.Parameter(codes[:ways].clone(), requires_grad=not elmes)
        self.elmes_scale = nn.Parameter(torch.ones(1))
        self.unk_emb = nn.Parameter(codes[ways].view(1, 1, -1).clone())
        self.encoder = Encoder(layers, feature_width + label_width, heads, mlp_width)
        self.output_proj = nn.Linear(feature_width + label_width, ways, bias=False)
        self.register_buffer("feature_mean", torch.zeros(feature_width) if standardise else None)
        if attention_gain:
            features = slice(label_width, None) if label_first else slice(feature_width)
            for block in self.modules():
                if isinstance(block, Block):
                    block.start_as_similarity(features, attention_gain)

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Features of the support [E,S,D], its labels [E,S] and the queries [E,Q,D] -> logits [E,Q,N]."""
        return self.output_proj(self.encoder(*self.tokens(support, labels, query)))

    def tokens(self, support: Tensor, labels: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """-> the queries' tokens [E,Q,W] and the support's [E,S,W]."""
        support_tokens = self._tokens(support, functional.embedding(labels, self.label_elmes) * self.elmes_scale)
        return self._tokens(query, self.unk_emb.expand(*query.shape[:2], -1)), support_tokens

    def _tokens(self, features: Tensor, codes: Tensor) -> Tensor:
        if self.feature_mean is not None:
            features = functional.normalize(features - self.feature_mean, dim=-1) * math.sqrt(features.shape[-1])
        return torch.cat([codes, features] if self.label_first else [features, codes], dim=-1)
