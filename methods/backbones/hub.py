"""Weights from the Hugging Face hub."""

from pathlib import Path

from fsbench.core.cache import cache_path, cached_json, digest
from fsbench.core.errors import InputError, first_line


def download(repository: str, name: str) -> Path:
    def fetch() -> str:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(repository, "model.safetensors")
        try:
            return cached if isinstance(cached, str) else str(hf_hub_download(repository, "model.safetensors"))
        except Exception as error:  # the hub client's errors vary with its HTTP library
            raise InputError(
                f"Cannot download the weights of '{name}' ({first_line(error)}). Fetch model.safetensors and "
                f"config.json from https://huggingface.co/{repository} into one folder on another machine, and "
                "pass the local file: --backbone FOLDER/model.safetensors."
            ) from error

    key = digest(repository)
    if not Path(cached_json("downloads", key, fetch)).is_file():
        cache_path("downloads", f"{key}.json").unlink(missing_ok=True)
    return Path(cached_json("downloads", key, fetch))
