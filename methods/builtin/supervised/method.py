"""A linear classifier of the training classes on top of the encoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsbench.datasets.labelled import LabelledImages
from fsbench.methods.api.context import FitContext
from fsbench.methods.api.spec import implements
from fsbench.methods.builtin.supervised import spec
from fsbench.methods.toolkit.encoders import EncoderMethod
from fsbench.methods.toolkit.heads import nearest_unit_centroid
from fsbench.methods.toolkit.views import strong_view


@implements(spec.SUPERVISED)
class Supervised(EncoderMethod):
    settings: spec.SupervisedSettings

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        pixels, labels = self.pixels(data.images), torch.from_numpy(data.labels)
        classifier = nn.Sequential(self.encoder, nn.Linear(self.encoder.width, len(data.sizes)))

        def loss(step: int) -> Tensor:
            positions, images = pixels.random_rows(1, min(self.settings.batch_size, len(pixels)))
            logits = classifier(strong_view(images[0], self.settings))
            return functional.cross_entropy(logits, labels[positions[0]].to(self.device))

        context.train(classifier, loss)

    def classify(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        return nearest_unit_centroid(support, labels, query)
