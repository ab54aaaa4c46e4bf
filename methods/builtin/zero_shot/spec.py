"""Zero-shot classification's settings and record."""

from dataclasses import dataclass, replace

from fsbench.core.errors import InputError
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.settings import MethodSettings
from fsbench.methods.api.spec import head_spec
from fsbench.methods.api.traits import Traits

NAME = "{}"


@dataclass(frozen=True)
class ZeroShotSettings(MethodSettings):
    prompt: str = f"a photo of a {NAME}."

    def traits(self, declared: Traits, ways: int) -> Traits:
        return replace(declared, reads_class_names=True, needs_text_tower=True)

    def check(self, ways: int, image_size: int, backbone: Backbone | None) -> None:
        if NAME not in self.prompt:
            raise InputError(f"The prompt needs {NAME} where the class's name goes, as in '{ZeroShotSettings.prompt}'")


ZERO_SHOT = head_spec(
    name="zero-shot",
    title="Zero-shot",
    implementation="fsbench.methods.builtin.zero_shot.method:ZeroShot",
    summary="The class whose name, in a prompt, is nearest under CLIP's text tower. It ignores the support.",
    citation="Radford et al., Learning Transferable Visual Models From Natural Language Supervision (2021), "
    "https://arxiv.org/abs/2103.00020",
    departures=("It takes one prompt, where the paper averages several that were written for each dataset.",),
    Settings=ZeroShotSettings,
)
