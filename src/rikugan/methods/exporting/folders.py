"""A standard Hugging Face folder. It appears only once it is verified, so a failure leaves nothing."""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rikugan.core.errors import FileError, UnsupportedModelError
from rikugan.core.files import PathLike, size_text
from rikugan.core.memory import require_memory
from rikugan.model.binding.binding import Binding
from rikugan.model.loading import sentences
from rikugan.model.loading.loader import is_folder_name, quietly


def require_new_folder(folder: PathLike, source: str) -> Path:
    target = Path(folder).expanduser().resolve()
    if Path(source).is_dir() and target.is_relative_to(Path(source).resolve()):
        raise FileError(f"{target} is the model's own folder, or inside it. Choose another.")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise FileError(f"{target} exists already, and was left as it is. Choose a new folder.")
    if not target.parent.is_dir():
        raise FileError(f"Can't write {target}: the folder {target.parent} doesn't exist. Create it first.")
    return target


def source_of(binding: Binding) -> str:
    """The model's name, with no path in it: also if its folder is gone, or the name goes on after the folder's."""
    name = binding.shape.name
    return Path(name).resolve().name if is_folder_name(name) or name.count("/") > 1 else name


@contextmanager
def drafting(binding: Binding, target: Path, size: int, texts: Mapping[str, str]) -> Iterator[Path]:
    """A folder with the tokenizer and `texts`, among them a README.md. It becomes `target` if the block succeeds."""
    if size > (free := shutil.disk_usage(target.parent).free):
        raise FileError(
            f"The model takes {size_text(size)}, and the disk of {target.parent} has {size_text(free)} free."
        )
    draft = target.parent / f".rikugan-{secrets.token_hex(6)}.tmp"
    try:
        draft.mkdir()
        with quietly():
            if binding.processor is not None:
                binding.processor.save_pretrained(draft)
            yield draft
        for name, text in texts.items():
            (draft / name).write_text(text, "utf-8")
        for weights in draft.rglob("*.safetensors"):  # they are written private, whatever the umask
            shutil.copymode(draft / "README.md", weights)
        draft.replace(target)
    except Exception as error:
        # The tokenizers library reports a failed write as a bare Exception.
        if not (isinstance(error, OSError | SafetensorError) or "(os error " in str(error)):
            raise
        raise FileError(
            f"Can't write {target}: {getattr(error, 'strerror', None) or error}. Nothing was left."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_checkpoint(
    binding: Binding,
    model: Any,
    target: Path,
    check: Callable[[Any], object],
    texts: Mapping[str, str],
    files: Mapping[str, Callable[[Path], object]] | None = None,
) -> None:
    """`check` is given the model as it is read back, and raises if it is wrong. `files` has what writes each."""
    size = sum(weight.nbytes for weight in model.parameters())
    with drafting(binding, target, size, texts) as draft:
        require_memory(size, "Reloading the export to verify it", "Export on a machine with more memory.")
        with sentences.saved_apart(model, draft):
            model.save_pretrained(draft)
        read, report = type(model).from_pretrained(
            draft, dtype=model.dtype, local_files_only=True, ignore_mismatched_sizes=True, output_loading_info=True
        )
        if unfit := sorted(key for key, *_ in report["mismatched_keys"]):
            raise UnsupportedModelError(
                f"{binding.shape.name} can't be exported: its {unfit[0]} has a size that the new config doesn't give "
                "it, as when one weight reads all the layers."
            )
        if binding.traits.output == "embedding":
            sentences.attach(read, draft)
        check(read)
        for name, write in (files or {}).items():
            write(draft / name)
