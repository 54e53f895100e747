"""Read Parquet files and Hugging Face datasets, a batch at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from acctrain.errors import UsageError
from acctrain.files.rows import Options, Part
from acctrain.files.splits import VALIDATION, preferred

BATCH_ROWS = 1024
_BINARY_BATCH_ROWS = 16  # a row with a photo holds megabytes


def read_parquet(path: Path, options: Options) -> Part:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def refusal(error: Exception) -> UsageError:
        return UsageError(f"{path} is not a readable Parquet file ({error}). Copy or write it again.")

    def batches() -> Iterator[Any]:
        try:
            with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
                yield from file.iter_batches(_batch_rows(file.schema_arrow), use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise refusal(error) from None

    try:
        return _read_batches(str(path), pq.read_schema(path), batches)
    except (pa.ArrowException, OSError) as error:
        raise refusal(error) from None


def read_saved_dataset(folder: Path, split: str) -> tuple[Part, list[Path]]:
    """Read what `save_to_disk` wrote. Return the files that hold the data too."""
    import datasets

    try:
        loaded = datasets.load_from_disk(str(folder), keep_in_memory=False)
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"{folder} is not a complete saved dataset ({error}). Save it again.") from None
    return _read_dataset(str(folder), loaded, split, f"Name one as {folder}/SPLIT.")


def read_hub_dataset(name: str, config: str | None, split: str) -> tuple[Part, list[Path]]:
    """Download a dataset, or take it from the cache. Return the files that hold the data too."""
    import datasets

    try:
        loaded = datasets.load_dataset(name, config)
    except Exception as error:  # the network, the hub and the builders share no base class
        raise UsageError(
            f"There is no file or folder {name}, and it could not be loaded as a Hugging Face dataset "
            f"(OWNER/NAME[:CONFIG][@SPLIT]): {error}"
        ) from None
    with_config = f"{name}:{config}" if config else name
    return _read_dataset(name, loaded, split, f"Name one as {with_config}@SPLIT.")


def _read_dataset(name: str, dataset: Any, split: str, advice: str) -> tuple[Part, list[Path]]:
    has_validation = isinstance(dataset, dict) and split == "train" and not dataset.keys().isdisjoint(VALIDATION)
    if isinstance(dataset, dict):
        found = next((key for key in preferred(split) if key in dataset), None)
        if found is None:
            raise UsageError(f"{name} has no split {split!r}, only {', '.join(dataset)}. {advice}")
        name = f"{name}, split {found!r}"
        dataset = dataset[found]
    schema = dataset.features.arrow_schema
    part = _read_batches(name, schema, lambda: dataset.with_format("arrow").iter(_batch_rows(schema)))
    files = [Path(entry["filename"]) for entry in dataset.cache_files]
    class_names = [path for file in files[:1] if (path := file.with_name("dataset_info.json")).exists()]
    return replace(part, has_validation=has_validation), files + class_names


def _batch_rows(schema: Any) -> int:
    return _BINARY_BATCH_ROWS if any("binary" in str(kind) for kind in schema.types) else BATCH_ROWS


def _class_names(feature: Any) -> list[str] | None:
    """Return the class names of a `ClassLabel` feature, or of a list of them."""
    if isinstance(feature, list) or (isinstance(feature, dict) and "feature" in feature):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    return feature["names"] if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else None


def _read_batches(name: str, schema: Any, batches: Callable[[], Iterable[Any]]) -> Part:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    class_names = {
        schema.names.index(column): dict(enumerate(names))
        for column, feature in features.items()
        if column in schema.names and (names := _class_names(feature))
    }

    def records() -> Iterator[tuple[int, list[Any]]]:
        position = 0
        for batch in batches():
            columns = [column.to_pylist() for column in batch.columns]
            for index, names in class_names.items():
                columns[index] = [
                    [*map(names.get, label)] if isinstance(label, list) else names.get(label)  # -1 means unlabelled
                    for label in columns[index]
                ]
            for values in zip(*columns, strict=True):
                position += 1
                yield position, list(values)

    return Part(name, "row", [column.strip() for column in schema.names], records, is_padded=True)
