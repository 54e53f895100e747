"""Upload a run's export to the Hugging Face Hub, as a private model unless --public is given.

Only the files that acctrain wrote and the model card are sent. Log in first, with `hf auth login` or HF_TOKEN.
"""

import argparse
import re
from pathlib import Path
from typing import Any

from acctrain.bucket.folder import view_folder
from acctrain.cli.models import HUB_NAME
from acctrain.errors import RunFailed, UsageError, first_few, first_line
from acctrain.folder.ownership import CARD, LocalFiles, exported_names
from acctrain.monitor.console import say, show

_MODEL = re.compile(r"adapter_config\.json|Modelfile|[^/]*\.(safetensors|bin|gguf|onnx)(\.index\.json|\.data)?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder or URL, or the folder of any export")
    parser.add_argument("name", metavar="OWNER/NAME", help="the model's name on the Hub")
    parser.add_argument("--public", action="store_true", help="let anyone download it")
    parser.add_argument("--overwrite", action="store_true", help="also delete an earlier model of another format there")


def run(args: argparse.Namespace) -> None:
    if not HUB_NAME.fullmatch(args.name):
        raise UsageError(f"{args.name!r} is no name on the Hub. Give OWNER/NAME, such as my-team/ticket-router.")
    folder = view_folder(args.run)
    model_dir = folder.fetch_model() if folder.exists() and not folder.path.is_file() else None
    names = exported_names(LocalFiles(model_dir)) if model_dir else []
    if not model_dir or not names:
        raise UsageError(f"{args.run} holds no export. Give a run folder, or write one with `acctrain export`.")
    names = sorted({*names, CARD} if (model_dir / CARD).is_file() else names)

    import huggingface_hub as hub

    if not hub.get_token():
        raise UsageError(
            "You are not logged in to the Hub. Run `hf auth login`, or set HF_TOKEN to a token that writes."
        )
    try:
        url = _upload(hub, model_dir, names, args.name, public=args.public, overwrite=args.overwrite)
    except UsageError:
        raise
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise UsageError(f"Your token may not write to {args.name}. Check the owner, and its rights.") from None
        raise RunFailed(f"Could not upload to {args.name}: {first_line(error)}. Run the command again.") from error
    show(url)


def _upload(hub: Any, model_dir: Path, names: list[str], repository: str, *, public: bool, overwrite: bool) -> str:
    """Upload the files in one commit, and return the model's address."""
    api = hub.HfApi()
    url = api.create_repo(repository, private=not public, exist_ok=True)
    info = api.model_info(repository)
    if not info.private and not public:
        raise UsageError(
            f"{repository} exists and is public, so nothing was sent. Add --public, or choose another name."
        )
    if info.private and public:
        # Making it public would also publish all that it has ever held.
        raise UsageError(f"{repository} exists and is private. Leave out --public, or make it public on the Hub first.")
    stale = sorted(
        name for file in info.siblings or () if _MODEL.fullmatch(name := file.rfilename) and name not in names
    )
    if stale and not overwrite:  # They would be loaded in the place of these, or with this model's tokenizer.
        raise UsageError(
            f"{repository} holds a model in another form ({first_few(stale, 3)}), so nothing was sent. Choose another "
            "name, or add --overwrite to delete that."
        )
    say(f"Uploading {first_few(names, 6)} to the {'public' if public else 'private'} model {repository}.")
    operations = [hub.CommitOperationAdd(name, model_dir / name) for name in names]
    operations += [hub.CommitOperationDelete(name) for name in stale]
    api.create_commit(repository, operations, commit_message="Upload a model trained with acctrain")
    return str(url)
