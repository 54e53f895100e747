"""Adds a trained model's answers to the rows of a file. Each recipe says how it answers."""

import json
import logging
import math
import pkgutil
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM

from acctrain import UsageError
from acctrain.checkpoint.upgrade import upgrade_export
from acctrain.errors import first_few, require
from acctrain.files import Field, Row, Table, find_field, is_compound, names_in, open_table, write_table
from acctrain.folder.provenance import may_replace_file, note_own_file
from acctrain.files.prepared.encoding import in_chunks
from acctrain.hf.loading import load
from acctrain.files.prepared.remote import local_source
from acctrain.update.precision import has_native_bf16

log = logging.getLogger(__name__)

TASK_FILE = "acctrain.json"
"""Beside an exported model: the recipe and the columns that it was trained with."""
FLAG = "--{}-column"
_TOKENS_AT_ONCE = 2048
_WEIGHTS_SHARE = 0.6  # of a GPU's free memory; generation needs the rest

Answerer = Callable[[list[Row]], list[list[Any]]]
"""From some rows to the values to add to each."""


@dataclass(frozen=True)
class Request:
    """What `acctrain predict` was asked."""

    model_dir: Path
    task: dict[str, Any]
    source: str
    output: Path | None
    given: dict[str, str]
    """The columns that flags name, by role."""
    encoding: str | None
    header: bool
    max_new_tokens: int
    overwrite: bool = False
    max_lost: float | None = None

    def open(self, known: Iterable[str], opener: Callable[..., Table] = open_table, **forms: Any) -> Table:
        known = [*known, *names_in([*self.task["columns"].values(), *self.given.values()])]
        options = {"encoding": self.encoding, "header": self.header, "split": "test", "flag_prefix": "--"}
        table = opener(local_source(self.source), known=known, **options, **forms)
        if self.output is not None and self.output.exists() and any(map(self.output.samefile, table.files)):
            raise UsageError(f"{self.output} is the input. Give --output another name.")
        if self.output is not None and not (self.overwrite or may_replace_file(self.output)):
            raise UsageError(
                f"{self.output} exists, and acctrain did not write it or it has been edited since. Give --output "
                "another name, or add --overwrite."
            )
        return table

    def as_trained(self, table: Table, roles: Collection[str]) -> dict[str, str]:
        """Return the columns of training, of these roles, that the table has too. Refuse a flag for another role."""
        if extra := self.given.keys() - roles:
            raise UsageError(f"This model has no use for {FLAG.format(min(extra))}. Leave it out.")
        return {role: name for role, name in self.task["columns"].items() if role in roles and _has(table, name)}

    def refuse_other_input(self, table: Table, columns: Mapping[str, Field]) -> None:
        """Refuse to give the model one column, unasked, where it was trained on a template of several."""
        for role, name in self.task["columns"].items():
            used = re.findall(r"\{([^{}]+)\}", name)
            if used and name != f"{{{used[0]}}}" and role in columns.keys() - self.given and columns[role].name != name:
                missing = [column for column in used if not _has(table, column)]
                raise UsageError(
                    f"The model was trained on the {role} {name!r}, and {table.name} has no column "
                    f"{first_few(map(repr, missing), 3)}. Add it, or say what the model is to see, as in "
                    f"{FLAG.format(role)} {columns[role].name!r}."
                )

    def write(self, table: Table, added: Sequence[str], answerer: Callable[[], Answerer]) -> None:
        """`answerer` loads the model, which it is asked to do only once the output is known to be writable."""
        names = list(table.columns)
        for name in added:
            while name in names:
                name += "_"
            names.append(name)
        write_table(self.output, names, (row.values + values for row, values in answered(table, answerer)))


def predict(
    model_dir: Path,
    source: str,
    output: Path | None,
    *,
    shown: Path | str | None = None,
    encoding: str | None = None,
    header: bool = True,
    max_new_tokens: int = 256,
    overwrite: bool = False,
    max_lost: float | None = None,
    **named_columns: str | None,
) -> None:
    """Write `source` with its answers to `output`, or to standard output. Columns are named as `text_column=...`."""
    if not (model_dir / TASK_FILE).is_file():
        raise UsageError(
            f"{shown or model_dir} holds no model from a built-in recipe that reads files. Give a run folder or its "
            "model/. If the run was killed before it wrote one, use `acctrain export` first."
        )
    task = read_task_file(model_dir)
    given = {name.removesuffix("_column"): value for name, value in named_columns.items() if value is not None}
    request = Request(model_dir, task, source, output, given, encoding, header, max_new_tokens, overwrite, max_lost)
    pkgutil.resolve_name("acctrain.cli.recipes:load_recipe_class")(task["task"])._predict(request)
    if output is not None:
        note_own_file(output)


def read_task_file(model_dir: Path) -> dict[str, Any]:
    """Return what a built-in recipe has noted beside its export, or nothing for any other folder."""
    file = model_dir / TASK_FILE
    return upgrade_export(json.loads(file.read_text())) if file.is_file() else {}


def answered(table: Table, answerer: Callable[[], Answerer]) -> Iterator[tuple[Row, list[Any]]]:
    """Each row, blank ones too, with the values to add to it. The model is loaded when the first is asked for."""
    answer = answerer()
    for chunk in in_chunks(table.rows(blank=True), lambda row: sum(len(str(value)) for value in row.values)):
        yield from zip(chunk, answer(chunk), strict=True)


def by_length(lengths: Mapping[int, int]) -> Iterator[list[int]]:
    """The keys, in batches of like lengths and of a bounded number of tokens."""
    waiting = sorted(lengths, key=lambda index: -lengths[index])
    while waiting:
        size = max(_TOKENS_AT_ONCE // lengths[waiting[0]], 1)
        yield waiting[:size]
        del waiting[:size]


def load_exported(kind: Any, model_dir: Path) -> Any:
    if (model_dir / "adapter_config.json").is_file():
        require("peft", "lora")
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU")
    device = None if on_cpu else torch.accelerator.current_accelerator(check_available=True)
    dtype = _widest_type_that_fits(model_dir, device) if device and kind is AutoModelForCausalLM else torch.float32
    model = load(kind, str(model_dir), dtype=dtype, use_kernels=False)
    return model.to(device or "cpu").eval()


def _widest_type_that_fits(model_dir: Path, device: torch.device) -> torch.dtype | str:
    """Choose fp32, in which the run was scored, unless a language model is too large for the GPU that way."""
    weights = 0
    for path in model_dir.glob("model*.safetensors"):
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:  # loading will say what is wrong
            weights += sum(math.prod(file.get_slice(name).get_shape()) for name in list(file.keys()))
    if not weights or device.type == "mps":  # an adapter's base is elsewhere, and MPS does not tell its free memory
        return "auto"
    if weights * torch.float32.itemsize <= _WEIGHTS_SHARE * torch.accelerator.get_memory_info(device)[0]:
        return torch.float32
    return torch.bfloat16 if has_native_bf16(device) else torch.float16


def warn_of_rows(rows: list[Row], problem: str) -> None:
    if rows:
        log.warning("%s: %s.", first_few((row.where for row in rows), 1), problem)


def _has(table: Table, name: str) -> bool:
    """Whether the table has the column, path or template of that name."""
    with suppress(UsageError):
        return name in table.columns or (is_compound(name) and bool(find_field(table, "", (), name, "")))
    return False
