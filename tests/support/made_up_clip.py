"""An episode in a made-up CLIP space, in which the texts are only roughly right."""

import torch
from torch.nn.functional import normalize

from fsbench.methods.api import registry
from fsbench.methods.toolkit.seeding import seeded

PROMPTS = "0 {} | 1 {}"


class Task:
    """It is its own backbone and text tower. `shots` has a number for each class."""

    scale = 100.0

    def __init__(self, shots, views=0, queries=40, width=24):
        self.digest = repr((shots, views, queries, width))
        generator, ways = torch.Generator().manual_seed(0), len(shots)
        shared, means = (torch.randn(count, width, generator=generator) for count in (1, ways))

        def around(centres, noise):
            return centres + noise * torch.randn(centres.shape, generator=generator)

        labels = torch.arange(ways).repeat_interleave(torch.tensor(shots))
        self.labels = labels[torch.randperm(len(labels), generator=generator)]
        self.support = around(2 * shared + means[self.labels], 1.5)
        self.views = around(self.support[:, None].expand(-1, views, -1), 0.5)
        self.query = around(2 * shared + means[torch.arange(queries) % ways], 1.5)
        true = torch.arange(4 * ways) % ways
        self.validation = around(2 * shared + means[true], 1.5), true
        self.raw_texts = around((2 * shared + 0.1 * means)[:, None].expand(-1, 2, -1), 0.6)  # [N,prompts,D]
        self.texts, self.unit_query = normalize(normalize(self.raw_texts, dim=-1).mean(1)), normalize(self.query)
        self.view_rows = normalize(self.views.flatten(0, 1)), self.labels.repeat_interleave(views)

    def text_tower(self):
        return self

    def embed_texts(self, texts, unit=True):
        found = torch.stack([self.raw_texts[int(text.split()[1]), int(text.split()[0])] for text in texts])
        return self.embed_features(found, unit)

    def embed_features(self, features, unit=True):
        return normalize(features, dim=-1) if unit else features

    def method(self, name, benchmark="", **values):
        spec = registry.find(name)
        values |= {"prompt": PROMPTS} if spec.declared.needs_text_tower else {}
        method, settings = spec.variant(values).load()(), spec.settings(values)
        traits = spec.traits(settings)
        method.settings, method.backbone, method.device, method.benchmark = settings, self, "cpu", benchmark
        method.build()
        method.class_names = tuple(map(str, range(len(self.texts))))
        method.validation = self.validation if traits.reads_validation else None
        method.views = self.views[:, : traits.views] if traits.views else None
        return method

    def logits(self, *arguments, **values):
        method = self.method(*arguments, **values)
        with seeded("head"):
            return method.classify(self.support[None], self.labels[None], self.query[None])[0]
