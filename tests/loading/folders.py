import json

from jumar.loading.hub import ModelSource


def write_folder(folder, files):
    """Writes text as it is and anything else as JSON, and returns the folder as a source."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return ModelSource(folder)


def index_of(*shards):
    return json.dumps({"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}})


def as_windows_saves(text):
    return "\ufeff" + text.replace("\n", "\r\n")
