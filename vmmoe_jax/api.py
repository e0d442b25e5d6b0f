"""The Python API, which the commands call. Each function refuses what it can before its slow imports."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_prep.errors import Incomplete, UserError, needs_extra
from data_prep.files import local_path
from data_prep.parts import Part
from vmmoe_jax.allocator import use_one_arena
from vmmoe_jax.config import load_config
from vmmoe_jax.decoders.options import DecoderConfig
from vmmoe_jax.settings import Overrides, parse_overrides

if TYPE_CHECKING:
    from data_prep.dataset import Dataset
    from data_prep.space import Encoder, Space
    from vmmoe_jax.inference.model import Model

type PathLike = str | Path
type Data = Dataset | PathLike
type Stored = Model | PathLike  # a model, a run or a bundle
type Result = dict[str, Any]  # what the command of that name prints with --json


def prepare(sources: Any, out: PathLike, **options: Any) -> "Dataset":
    """Embeds text into the data set `out`. The same call again resumes, and naming a new source adds it.

    `sources` is a path, a spec, a list of those or of texts, or a dictionary of any of them by domain. The options
    are those of `embed`.
    """
    use_one_arena()  # for the training that usually follows
    embed(sources, out, part=None, preview=False, **options)
    return _dataset(out)


def embed(
    sources: Any,
    out: PathLike | None = None,
    *,
    encoder: "PathLike | Encoder | None" = None,
    like: "Stored | Dataset | None" = None,
    max_tokens: int | None = None,
    prefix: str = "",
    min_concepts: int = 2,
    max_concepts: int | None = None,
    part: str | None = None,
    workers: int | None = None,
    preview: bool = False,
) -> Result:
    """`prepare`, but it gives a summary. It can do only share `I/N`, or only show how documents would be split."""
    if out is None and not preview:
        raise UserError("name the data set's folder with --out, or look at the concepts first with --preview")
    with needs_extra("prep"):
        from data_prep import prepare as preparing
        from data_prep import preview as previewing
        from data_prep.sources import sources_of

        share, folder = None if part is None else Part.parse(part), None if out is None else local_path(out)
        preparing.check_request(listed := sources_of(sources), folder, min_concepts, max_concepts, workers)
        space = _recorded_space(like, folder if encoder is None else None, max_tokens, prefix)
        if not (space or encoder) and any(source.kind == "vectors" for source in listed):
            raise UserError("name the encoder that made the vectors, with --encoder or --like")
        from vmmoe_jax.inference.encoders import choose_encoder

        chosen = choose_encoder(encoder, space, max_tokens, prefix, weights=not preview)
        if preview or folder is None:
            return previewing.preview(listed, chosen, min_concepts=min_concepts)
        limits: dict[str, Any] = {"min_concepts": min_concepts, "max_concepts": max_concepts, "part": share}
        return preparing.prepare(listed, folder, chosen, workers=workers, **limits)


def train(config: PathLike | Mapping[str, Any], data: Data, out: PathLike, **options: Any) -> "Model":
    """Trains a preset, a YAML file or a dictionary of settings, and gives the model that validated best.

    The same call again resumes. The options are those of `fit`.
    """
    fit(config, data, out, **options)
    return load(out)


def fit(
    config: PathLike | Mapping[str, Any],
    data: Data,
    out: PathLike,
    *,
    overrides: Overrides = (),
    init: "Stored | None" = None,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
    profile: bool = False,
    distributed: bool = False,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    peer_timeout: int = 100,
) -> Result:
    """`train`, but it gives the run's summary: a model that takes many devices may not load on one."""
    settings, folder = load_config(config, overrides), local_path(out)
    by_hand: tuple[Any, ...] = coordinator, processes, process_id
    if by_hand != (None,) * 3 and (None in by_hand or ":" not in by_hand[0] or not 0 <= by_hand[2] < by_hand[1]):
        raise UserError("--coordinator HOST:PORT, --processes N and --process-id I (0 to N-1) go together")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UserError(f"callbacks is a list of functions, such as [print], not {callbacks!r:.60}")

    use_one_arena()
    from vmmoe_jax.inference.stored import stored_model
    from vmmoe_jax.training import cluster, loop

    with cluster.joined(*by_hand, timeout=peer_timeout) if distributed or coordinator else nullcontext():
        start = None
        if isinstance(init, str | Path):
            start = stored_model(local_path(init)).model()
        elif init:
            start = init.in_memory()
        return loop.train(settings, _dataset(data), folder, init=start, callbacks=callbacks, profile=profile).summary()


def load(path: PathLike, *, data: "Data | None" = None, encoder: PathLike | None = None) -> "Model":
    """Opens a bundle, or a run at its best checkpoint.

    `data` is a data set for the `nearest` decoder to draw on. `encoder` says where the model's encoder is, when it
    is a folder that this machine has not used before.
    """
    from vmmoe_jax.inference.model import Model

    return Model(local_path(path), data=None if data is None else _dataset(data), encoder=encoder)


def evaluate(models: "Stored | Sequence[Stored] | Mapping[str, Stored]", data: Data, **options: Any) -> Result:
    """Compares models with tuned baselines on held-out documents. The options are the command's, with underscores.

    If a late stage fails, such as the judge, the error is an `Incomplete` that holds the figures so far.
    """
    from vmmoe_jax.evaluation import pipeline

    if options.get("train_data") is not None:
        options["train_data"] = _dataset(options["train_data"])
    return _whole(pipeline.evaluate(models, _dataset(data), **options))


def export(run: Stored, out: PathLike, *, bank: int = 0, data: PathLike | None = None) -> Result:
    """Writes a run's best weights as a bundle. `data` is where its data set is now, if a `bank` needs it."""
    from vmmoe_jax.decoders.nearest import SampledBank
    from vmmoe_jax.inference.bundle import Bundle, write_bundle
    from vmmoe_jax.inference.stored import host_weights, stored_model

    if not isinstance(run, str | Path):
        if data is not None:
            raise UserError("a model draws its bank from the data set that it was loaded with: give data= to load")
        return run.export(out, bank=bank)
    if isinstance(stored := stored_model(local_path(run)), Bundle):
        raise UserError(f"{run} is a bundle already")
    sample = SampledBank.of(stored.dataset(None if data is None else local_path(data)), bank) if bank else None
    model = stored.model()
    return write_bundle(model, host_weights(model), local_path(out), bank=sample).summary()


def decode(vectors: PathLike, *, like: PathLike | None = None, data: PathLike | None = None, **options: Any) -> Result:
    """A .npy file as text, or a folder from `evaluate(save_vectors=)` as text and its scores."""
    if not (path := local_path(vectors)).exists():
        raise UserError(f"{vectors} does not exist")
    from vmmoe_jax.evaluation import pipeline

    like, data = (None if each is None else local_path(each) for each in (like, data))
    return _whole((pipeline.decode_folder if path.is_dir() else pipeline.decode_file)(path, like, data, **options))


def train_decoder(data: PathLike, out: PathLike, *, overrides: Overrides = ()) -> Result:
    config = DecoderConfig.from_flat(parse_overrides(overrides, example="steps=500"))
    with needs_extra("decode"):
        from vmmoe_jax.decoders.training import train_decoder
    return train_decoder(config, local_path(data), local_path(out))


def inspect(path: PathLike) -> Result:
    """Describes a data set, a run or a bundle. Checks the files of a data set or a bundle."""
    from vmmoe_jax.inference.stored import holds_model, stored_model

    if holds_model(folder := local_path(path)):
        summary = stored_model(folder).summary()
        return {"kind": "run" if "run" in summary else "bundle"} | summary
    dataset = _dataset(folder)
    dataset.verify()
    return {"kind": "data"} | dataset.summary()


def search(data: Data, query: str, *, k: int = 10, encoder: str | None = None) -> Result:
    from data_prep.search import check_query, nearest_concepts
    from vmmoe_jax.inference.encoders import encoder_for, light_encoder

    check_query(query, k)
    dataset = _dataset(data)
    chosen = light_encoder(dataset.space, encoder) or encoder_for(dataset.space, encoder)
    return {"query": query, "concepts": nearest_concepts(dataset, chosen, query, k)}


def plan(
    config: PathLike | Mapping[str, Any],
    target: str,
    *,
    overrides: Overrides = (),
    width: int = 768,
    domains: int = 1,
    compile: bool = False,
    hlo: PathLike | None = None,
) -> Result:
    """Sizes a run for hardware that is not at hand. `width` is the vectors'. `hlo` is a file for the compiled step."""
    if min(width, domains) < 1:
        raise UserError(f"--width and --domains must be 1 or more, not {min(width, domains)}")
    file = None if hlo is None else local_path(hlo)
    if file and not compile:
        raise UserError("--hlo needs --compile")
    if file and (file.is_dir() or not file.parent.is_dir()):
        raise UserError(f"--hlo needs a file in a folder that exists, not {file}")
    settings = load_config(config, overrides)
    from vmmoe_jax.training.plan import plan

    return plan(settings, target, vector_width=width, domains=domains, compile=compile, hlo=file)


def _dataset(data: Data) -> "Dataset":
    from data_prep.dataset import Dataset

    use_one_arena()
    return data if isinstance(data, Dataset) else Dataset(local_path(data))


def _whole(result: Result) -> Result:
    if "error" in result:
        raise Incomplete(result)
    return result


def _recorded_space(like: Any, out: Path | None, max_tokens: int | None, prefix: str) -> "Space | None":
    """That of `like`, or else of the data set, unless the options describe one."""
    from data_prep.manifest import MANIFEST, Manifest

    if like is None:
        space = Manifest.read(out).space if out and (out / MANIFEST).is_file() and max_tokens is None else None
        if space and prefix not in ("", space.prefix):
            raise UserError(f"{out} has the prefix {space.prefix!r}: leave out --prefix, or prepare a new folder")
        return space
    from vmmoe_jax.inference.stored import stored_space

    space = stored_space(local_path(like)) if isinstance(like, str | Path) else like.space
    if max_tokens not in (None, space.max_tokens):
        raise UserError(f"{like} has a budget of {space.max_tokens} tokens: leave out --max-tokens")
    if prefix not in ("", space.prefix):
        raise UserError(f"{like} has the prefix {space.prefix!r}: leave out --prefix")
    return space
