"""Tiny models in the Hugging Face layout, to copy and to change."""

import json
import shutil

from tests.support import TINY_MODELS

TINY_T5 = TINY_MODELS.with_name("tiny_t5")
FOLDERS = {
    **{folder.name: folder for folder in sorted(TINY_MODELS.iterdir())},
    **{f"{folder.name}_t5": folder for folder in sorted(TINY_T5.iterdir())},
}


def read_json(path):
    return json.loads(path.read_text())


def changed_copy(name, destination, **changes):
    """Each keyword names a JSON file without its suffix, and gives keys to set in that file."""
    folder = shutil.copytree(FOLDERS[name], destination)
    for stem, keys in changes.items():
        path = folder / f"{stem}.json"
        path.write_text(json.dumps((read_json(path) if path.exists() else {}) | keys))
    return folder
