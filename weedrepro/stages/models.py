"""Resolve the pretrained models that the settings name: `starter`, a local path, or a Hugging Face Hub id."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from weedrepro.errors import UserError
from weedrepro.generator.options import EncoderOptions, LocatedEncoderOptions
from weedrepro.generator.provenance import compute_base_digest, read_adapter_header
from weedrepro.stages.run_state import Run
from weedrepro.starter import RELEASED_BASE_DIGESTS, UNRECORDED_BASE_VERSIONS, list_starter_bases
from weedrepro.utils.download import (
    DIFFUSERS_MODEL_FILES,
    OPEN_CLIP_MODEL_FILES,
    SINGLE_MODEL_FILES,
    DownloadError,
    ModelFiles,
    download_file,
    download_model,
    get_base_url,
)
from weedrepro.workflow.fingerprint import compute_fingerprint
from weedrepro.workflow.store import External, StoredResult, list_results

STARTER_DIRECTORY = Path(__file__).parents[1] / "starter" / "weights"
ULTRALYTICS_RELEASE = "ultralytics/assets/releases/download/v8.4.0"
FID_WEIGHTS = "toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth"


class _CandidateBase(NamedTuple):
    """A base model that an adapter may have been trained on."""

    directory: Path
    identity: str  # represents it in the fingerprint of a job's arguments


def _resolve_local_path(run: Run, path: Path) -> External:
    """Return `path` identified by its contents, using the digest cache of the store."""
    with run.cache_file_digests():
        return External.from_path(path)


def _download_from_hub(run: Run, repository: str, files: ModelFiles, setting: str) -> External:
    """Download `files` of the Hub's `repository`, unless they are cached. Errors name `setting`.

    The store pins the commit that it first used, so that an update on the Hub does not invalidate stored results.
    """
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise UserError(f"{setting}: '{repository}' is neither a local path nor a huggingface.co id like owner/model.")
    commit_file = run.downloads / f"{repository.replace('/', '--')}.commit"
    pinned_commit = commit_file.read_text(encoding="utf-8") if commit_file.exists() else None
    try:
        snapshot_directory = download_model(repository, files, pinned_commit or None, run.announce_download)
    except Exception as error:  # huggingface_hub also raises the exceptions of its HTTP library
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        example_files = ", ".join(alternatives[0] for alternatives in files.required[-3:])
        raise DownloadError(
            f"Cannot fetch {repository} from huggingface.co: {reason}\n"
            f"Check the name and the connection. Or download {example_files} and the other files in their "
            f"directories on another machine, keep the directory layout, and add: --set {setting}=PATH"
        ) from error
    commit = snapshot_directory.name
    if run.may_write and not pinned_commit:
        commit_file.parent.mkdir(parents=True, exist_ok=True)
        commit_file.write_text(commit, encoding="utf-8")
    return External(f"{repository}@{commit}", snapshot_directory)


def _resolve_source(run: Run, source: str, files: ModelFiles | None, setting: str) -> External:
    """Return the model at `source`, the value of `setting`: a local path, or `owner/repository[/path]` on the Hub.

    The model is a directory that contains `files` or, if `files` is None, a single file.
    """
    path = Path(source)
    if files is None and not path.is_file() and (path.exists() or source.count("/") < 2):
        raise UserError(f"{setting}: there is no file {source}.")
    if path.exists():
        return _resolve_local_path(run, path)
    if path.is_absolute() or source.startswith("."):
        raise UserError(f"{setting}: there is nothing at {source}.")
    parts = source.split("/")
    repository = "/".join(parts[:2])
    subpath = "/".join(parts[2:])
    repository_files = files.prepend_directory(subpath) if files else ModelFiles([[subpath]])
    snapshot = _download_from_hub(run, repository, repository_files, setting)
    return External(f"{snapshot.identity}/{subpath}".rstrip("/"), snapshot.location / subpath)


def _download_from_github(run: Run, url_path: str, hint: str = "") -> External:
    """Download the release asset at `url_path` into the store, unless it is there. Append `hint` to an error."""
    file = run.downloads / url_path.rpartition("/")[2]
    if not file.exists():
        run.announce_download(file.name, 0)
    try:
        return _resolve_local_path(run, download_file(f"{get_base_url('GITHUB')}/{url_path}", file))
    except DownloadError as error:
        raise DownloadError(f"{error}\n{hint}".strip()) from error


def resolve_base_model(run: Run) -> External:
    """Return the diffusion model that the setting `base.model` names."""
    source = run.settings.base.model
    if source == "starter":
        source = str(STARTER_DIRECTORY / "base")
    return _resolve_source(run, source, DIFFUSERS_MODEL_FILES, "base.model")


def _iterate_candidate_bases(run: Run, adapter_file: Path) -> Iterator[_CandidateBase]:
    """Yield the starter base of every release, and then the `tune_base` results of several stores.

    These are the store of `run`, and those that contain `adapter_file` or an adapter in the settings.
    """
    for directory in list_starter_bases(STARTER_DIRECTORY):
        yield _CandidateBase(directory, External.from_path(directory).identity)
    adapter_files = [adapter_file, *(Path(encoder.adapter) for encoder in run.settings.encoders.values())]
    stores = [run.store, *(path.resolve().parent.parent for path in adapter_files if path.is_file())]
    for store in dict.fromkeys(stores):
        for result in list_results(store, "tune_base"):
            yield _CandidateBase(result.location, result.name)


def _find_base_by_digest(candidates: Iterator[_CandidateBase], digest: str) -> Path | None:
    """Return the directory of the first of `candidates` whose weights have `digest`, or None."""
    return next((base.directory for base in candidates if compute_base_digest(base.directory) == digest), None)


def _find_legacy_training_base(adapter_file: Path, candidates: Iterator[_CandidateBase]) -> Path | None:
    """Return which of `candidates` an adapter of version 0.4.0 or earlier was trained on, or None.

    Such an `adapter_file` has no base digest. If it is in a store, its manifest has a fingerprint of the base.
    Otherwise its token width identifies the release, and so the starter base.
    """
    directory = adapter_file.parent
    manifest = StoredResult(directory.name, directory.parent).read_manifest()
    base_fingerprint = manifest.get("made_from", {}).get("base")
    if not base_fingerprint:
        version = UNRECORDED_BASE_VERSIONS.get(read_adapter_header(adapter_file).token_width or 0)
        return _find_base_by_digest(candidates, RELEASED_BASE_DIGESTS[version]) if version else None
    if directory.name.startswith("tune_base-"):  # the adapter was saved together with the tuned base
        return directory
    for base in candidates:
        # The fingerprint as those versions computed it. It must not follow changes to `workflow.fingerprint`.
        if hashlib.sha256(json.dumps([base.identity]).encode()).hexdigest().startswith(base_fingerprint):
            return base.directory
    return None


def _find_training_base(run: Run, adapter_file: Path) -> Path | None:
    """Return the starter or tuned base that `adapter_file` was trained on, or None if it is another or is missing."""
    candidates = _iterate_candidate_bases(run, adapter_file)
    if digest := read_adapter_header(adapter_file).metadata.get("base_digest"):
        return _find_base_by_digest(candidates, digest)
    return _find_legacy_training_base(adapter_file, candidates)


def resolve_adapter_base(run: Run, adapter_file: Path) -> External:
    """Return the base for `adapter_file`, and raise `UserError` if the adapter was trained on another.

    With `base.model=starter`, search the starter bases of all releases and the stored `tune_base` results for it.
    """
    source = run.settings.base.model
    if source == "starter":
        with run.cache_file_digests():
            directory = _find_training_base(run, adapter_file)
        if directory is None:
            raise UserError(
                f"The adapter {adapter_file} was not trained on a starter base, nor on a tune_base result in "
                f"{run.store} or in its own store. Name the model that it was trained on with --set base.model=PATH."
            )
        return _resolve_local_path(run, directory)
    base = resolve_base_model(run)
    if expected_digest := read_adapter_header(adapter_file).metadata.get("base_digest"):
        with run.cache_file_digests():
            actual_digest = compute_base_digest(base.location)
        if actual_digest != expected_digest:
            raise UserError(
                f"The adapter {adapter_file} was trained on the base with digest {expected_digest}, but "
                f"base.model={source} has digest {actual_digest}. Set base.model to the model that it was trained "
                "on; `starter` finds the starter base of any release, and a stored tune_base result."
            )
    return base


def resolve_initial_base(run: Run, encoder_name: str) -> External:
    """Return the base model that adapter training starts from for the encoder `encoder_name`."""
    if run.settings.encoders[encoder_name].adapter == "starter":
        return resolve_base_model(run)
    adapter = resolve_initial_adapter(run, encoder_name)
    return resolve_adapter_base(run, adapter.location) if adapter else resolve_base_model(run)


def resolve_encoder_arguments(run: Run, encoder_name: str) -> dict[str, EncoderOptions | External]:
    """Return the job arguments `encoder` and `encoder_files` for `encoder_name`, which go to `load_encoder`."""
    encoder = run.settings.encoders[encoder_name]
    files = OPEN_CLIP_MODEL_FILES if encoder.library == "open_clip" else SINGLE_MODEL_FILES
    model = _resolve_source(run, encoder.model, files, f"encoders.{encoder_name}.model")
    options = LocatedEncoderOptions(**encoder.options.model_dump(), digest=compute_fingerprint([model, encoder.tokens]))
    return {"encoder": options, "encoder_files": model}


def resolve_initial_adapter(run: Run, encoder_name: str) -> External | None:
    """Return the weights that adapter training starts from for `encoder_name`, or None for random initialization."""
    source = run.settings.encoders[encoder_name].adapter
    if source == "new":
        return None
    if source == "starter":
        source = str(STARTER_DIRECTORY / f"adapter_{encoder_name}.safetensors")
    return _resolve_source(run, source, None, f"encoders.{encoder_name}.adapter")


def resolve_quality_network(run: Run) -> External:
    """Return the network that the setting `quality.network` names, for FID and the Inception Score."""
    if run.settings.quality.network == "inception-2015-12-05":
        return _download_from_github(run, FID_WEIGHTS)
    return _resolve_source(run, run.settings.quality.network, SINGLE_MODEL_FILES, "quality.network")


def resolve_quality_clip(run: Run) -> External | None:
    """Return the CLIP model that the setting `quality.clip` names, or None if that is empty."""
    source = run.settings.quality.clip
    return _resolve_source(run, source, SINGLE_MODEL_FILES, "quality.clip") if source else None


def resolve_initial_detector(run: Run) -> External:
    """Return the weights that detector training starts from, which the setting `detector.start` names."""
    source = run.settings.detector.start
    if source == "starter":
        return External.from_path(STARTER_DIRECTORY / "detector.safetensors")
    if Path(source).exists() or not re.fullmatch(r"yolo11[nsmlx]\.pt", source):
        return _resolve_source(run, source, None, "detector.start")
    hint = "To use the starter detector that comes with weedrepro, add: --set detector.start=starter"
    return _download_from_github(run, f"{ULTRALYTICS_RELEASE}/{source}", hint)


def iterate_model_resolvers(run: Run) -> Iterator[Callable[[], object]]:
    """Yield a function for each model that `run` will load. Calling it resolves the model, and may download it."""
    yield partial(resolve_initial_detector, run)
    encoder_names = list(run.settings.synthetic_arms.values())
    if not encoder_names:
        return
    yield partial(resolve_base_model, run)
    yield partial(resolve_quality_network, run)
    yield partial(resolve_quality_clip, run)
    for encoder_name in dict.fromkeys([*encoder_names, run.settings.quality.probe]):
        yield partial(resolve_encoder_arguments, run, encoder_name)
    for encoder_name in encoder_names:
        yield partial(resolve_initial_adapter, run, encoder_name)
        yield partial(resolve_initial_base, run, encoder_name)


def fetch_models(run: Run) -> None:
    """Resolve every model of `run`, so that a missing one raises an error before any long job starts."""
    for resolve_model in iterate_model_resolvers(run):
        resolve_model()
