"""Files that their publisher has exported."""

import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download


def download(path: Path, repository: str, file: str) -> None:
    shutil.copy(hf_hub_download(repository, file), path)
