"""CAML (Fifty et al., 2024): CAMeLU's learner, on tasks of true classes."""

from dataclasses import dataclass, replace

import numpy as np
from pydantic import NonNegativeInt

from fsbench.datasets.labelled import LabelledImages
from fsbench.methods.api.context import FitContext
from fsbench.methods.api.settings import Traits
from fsbench.methods.builtin.camelu import (
    BACKBONE_DEPARTURE,
    CPU_DEPARTURE,
    InContextMethod,
    InContextSettings,
)
from fsbench.methods.toolkit.features import backbone_features
from fsbench.methods.toolkit.settings import Each, scaled_down
from fsbench.methods.toolkit.tasks.combining import by_dataset
from fsbench.methods.toolkit.tasks.drawn import LabelledTasks


@dataclass(frozen=True)
class CAMLSettings(InContextSettings):
    bank_images: NonNegativeInt = 0  # train on about this many images, spread over the classes; 0 for all

    def traits(self, declared: Traits, ways: int) -> Traits:
        traits = replace(super().traits(declared, ways), images_per_class=self.images_per_class(ways))
        return replace(traits, least_classes=ways, needed_for=f"{ways}-way tasks")


class CAML(InContextMethod):
    """CAMeLU's learner, trained on labelled tasks."""

    title = "CAML"
    citation = "Fifty et al., Context-Aware Meta-Learning (ICLR 2024), https://arxiv.org/abs/2310.10971"
    supervised = True
    departures = (
        "The defaults are the CAML of the CAMeLU paper: its sizes, its schedule and a learned class table. "
        "class_table=elmes gives the original frozen table; the original also has 24 layers on CLIP features "
        "(--backbone vit_base_patch16_clip_224.openai+gelu, with the authors' resize, crop and activation).",
        BACKBONE_DEPARTURE,
        CPU_DEPARTURE,
    )
    Settings = CAMLSettings
    test_settings = ("centre",)
    setting_variants = {"learn_attention": lambda: CAMLFromRandomStart}
    settings: CAMLSettings

    def fit(self, data: LabelledImages, context: FitContext) -> None:
        settings, banks, makers = self.settings, [], []
        for part in data.parts:
            share = settings.bank_images // len(data.parts) // len(part.sizes) if settings.bank_images else len(part)
            sizes = np.minimum(part.sizes, max(share, settings.images_per_class(self.ways)))
            # A class's images are in hash order, so its first ones are a fair sample.
            firsts = [start + np.arange(size) for start, size in zip(part.starts, sizes, strict=True)]
            banks.append(backbone_features(self.backbone, part.images.select(np.concatenate(firsts))))
            makers.append(LabelledTasks(sizes, banks[-1].__getitem__))
        self.fit_on(by_dataset(makers), banks, context)

    presets = scaled_down(
        steps=Each(40, 700, 1500),
        learning_rate=Each(5e-4, 5e-5, 5e-5),
        warmup_steps=Each(4, 30, 30),
        final_rate=0.0,
        clip_norm=0.0,
        tasks_per_step=Each(16, 64, 64),
        queries_per_task=1,
        train_shots=Each((1, 1, 1, 3), (1, 1, 1, 3), (1, 5, 3, 5)),
        layers=2,
        heads=1,
        mlp_width=256,
        label_width=64,
        standardise_features=True,
        attention_gain=1.0,
        label_gain=Each(6.0, 6.0, 4.0),
        bank_images=Each(256, 10_000, 64_000),
    )


class CAMLFromRandomStart(CAML):
    """Under `learn_attention`, with CAMeLU's values for that."""

    title = CAML.title
    presets = scaled_down(
        steps=Each(40, 1200, 1200),
        learning_rate=1e-3,
        warmup_steps=Each(4, 30, 30),
        final_rate=0.0,
        clip_norm=0.0,
        tasks_per_step=Each(16, 128, 128),
        queries_per_task=1,
        train_shots=Each((1,), (1,), (1, 1, 1, 5)),
        layers=2,
        heads=4,
        mlp_width=256,
        label_width=32,
        standardise_features=True,
        centre="shrunk",
        label_gain=1.0,
        components=128,
        feature_dropout=0.7,
        bank_images=Each(256, 10_000, 64_000),
    )
