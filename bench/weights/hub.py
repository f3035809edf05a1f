"""Files of a model on the Hugging Face hub, or in a folder."""

from contextlib import suppress
from pathlib import Path

from bench.cache import stop_if_only_looking
from bench.errors import BenchError, Unavailable
from bench.progress import note

WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class NoSuchFile(BenchError):
    """The model was found, and lacks the file."""


def fetch_if_present(repository: str, name: str, *, folder: Path | None = None) -> Path | None:
    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

    if not folder and try_to_load_from_cache(repository, name) is _CACHED_NO_EXIST:
        return None
    try:
        return fetch(repository, name, folder=folder)
    except NoSuchFile:
        return None


def fetch(repository: str, *names: str, folder: Path | None = None) -> Path:
    """The first of `names` that the model has. A copy in the hub's cache serves without the network."""
    if folder:
        for name in names:
            if (folder / name).is_file():
                return folder / name
        raise NoSuchFile(f"{folder} has no {' or '.join(names)}. Copy the files of {repository} into it.")

    from huggingface_hub import errors, hf_hub_download

    problems: list[Exception] = []
    try:
        for name in names:
            with suppress(errors.LocalEntryNotFoundError):
                return Path(hf_hub_download(repository, name, local_files_only=True))
    except errors.HFValidationError as error:
        raise BenchError(
            f"'{repository}' is not a model's name on the hub. Write it as OWNER/NAME; "
            "for a copy on disk, add --set method.folder=DIR."
        ) from error
    stop_if_only_looking()
    if names == WEIGHTS:
        note(f"Downloading the weights of {repository}.")
    for name in names:
        try:
            return Path(hf_hub_download(repository, name))
        except errors.GatedRepoError as error:
            raise Unavailable(
                f"{repository} is gated. Ask for access on its Hugging Face page, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise Unavailable(
                f"The Hugging Face hub has no model {repository} that you may see. Check its name; "
                "if it is private or gated, run `hf auth login` or set HF_TOKEN."
            ) from error
        except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
            problems.append(error)
    if all(getattr(getattr(error, "response", None), "status_code", None) == 404 for error in problems):
        raise NoSuchFile(f"{repository} has no {' or '.join(names)}. Choose an image encoder that has.")
    raise Unavailable(
        f"Cannot download {repository} ({_line(problems[0].__cause__ or problems[0])}). Check its name, "
        "the network and, if it is gated, HF_TOKEN. Or copy its files here and add --set method.folder=DIR."
    ) from problems[0]


def _line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
