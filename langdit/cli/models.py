"""`langdit sample` and `langdit score`."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast, get_args

import typer

from langdit.cli.options import Device, Json, Step, WorkspaceOption, parse_step
from langdit.config.content_hashes import ContentHasher
from langdit.config.settings import EvalSettings, Protocol
from langdit.console import print_line, say
from langdit.errors import InputError, suggest
from langdit.files import user_path
from langdit.registry.metrics import ERROR_UNITS
from langdit.text import MISSING, printable
from langdit.workspace.stores.locations import DEFAULT_WORKSPACE

if TYPE_CHECKING:
    from langdit.api.pretrained import Model

Batch = Annotated[int | None, typer.Option(min=1, help="Rows at a time. It does not change the result.")]


def _located(setting: str, value: str) -> str:
    """An option that names a folder or a hub id, read as the setting of its kind is in a sweep."""
    return ContentHasher().locate(setting, value, Path.cwd())


def _find_model(model: str, location: str) -> str:
    """A path or hub id as it is, or else a run of the workspace: by its id, its folder's name or `R7-seed42`."""
    if user_path(model).exists() or "/" in model:
        return model
    from langdit.workspace.workspace import Workspace

    workspace = Workspace(location)
    recorded = workspace.recorded_runs()
    names = {f"{run.variant}-seed{run.seed}" for run in recorded.all}
    named = [run for run in recorded.all if run.run_id == model]
    named += [run for run in recorded.current if f"{run.variant}-seed{run.seed}" == model]
    paths = sorted({folder.path for run in named if (folder := workspace.find_run(run))})
    if model in workspace.store.children("trials"):
        paths = [f"trials/{model}"]
    if not paths:
        raise InputError(
            f"'{model}' is no folder, hub id or run of {workspace.location}. {suggest(model, sorted(names))}"
        )
    if len(paths) > 1:
        raise InputError(
            f"'{model}' could be any of {', '.join(path.removeprefix('trials/') for path in paths)}. Name one."
        )
    return workspace.store.url(paths[0])


def _record(model: "Model", index: int, ids: list[int], keep_special: bool) -> dict[str, Any]:
    from langdit.evaluation.texts import PADDING_FIELD

    text = model.decode(ids, keep_special) if model.has_tokenizer else " ".join(map(str, ids))
    padding = model.padding_in(ids) if model.has_tokenizer else []
    return {"sample_id": index, "text": text, "token_ids": ids} | ({PADDING_FIELD: padding} if padding else {})


def sample(
    model: Annotated[
        str,
        typer.Argument(
            help="A run (its folder, its id or R7-seed42), a checkpoint, or a released LangFlow folder or hub id."
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write JSON Lines here instead of printing text.")
    ] = None,
    count: Annotated[int, typer.Option("--count", "--samples", "-n", min=1, help="How many.")] = 8,
    nfe: Annotated[int | None, typer.Option(min=1, help="Denoising steps. By default the run's own.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="With its id, this fixes a sample. By default the run's.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="Divides the logits. By default the run's.")] = None,
    batch: Batch = None,
    step: Step = None,
    keep_special: Annotated[
        bool, typer.Option("--keep-special", help="Keep BOS and EOS, as the langflow and mdlm protocols do.")
    ] = False,
    tokenizer: Annotated[str | None, typer.Option(help="For a released model: a hub id or a folder.")] = None,
    plugin: Annotated[list[str] | None, typer.Option(help="A plugin that the model needs.")] = None,
    trust_stored_plugins: Annotated[
        bool, typer.Option("--trust-stored-plugins", help="Run the copy of its plugins that is stored with the model.")
    ] = False,
    sampler: Annotated[
        str | None, typer.Option(help="own, euler, heun, ddpm or a plugin's. By default the run's.")
    ] = None,
    self_cond: Annotated[str | None, typer.Option(help="plain or weighted. By default the run's.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Text that every sample starts with.")] = None,
    suffix: Annotated[str | None, typer.Option(help="Text that every sample ends with.")] = None,
    device: Device = "cpu",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Generate text from a trained model."""
    from langdit.api.pretrained import load
    from langdit.workspace.stores.base import LocalStore

    loaded = load(
        _find_model(model, workspace),
        step=parse_step(step),
        device=device,
        plugins=plugin or (),
        tokenizer=tokenizer and _located("data.tokenizer", tokenizer),
        trust_stored_plugins=trust_stored_plugins,
    )
    if loaded.has_tokenizer:
        loaded.decode([0])  # A tokenizer that cannot be had is reported before the work, not after.
    else:
        say(
            "Warning: this model comes without a tokenizer, so the text is its token ids. Give one with --tokenizer.",
            "yellow",
        )
    rows = loaded.sample(
        count,
        nfe,
        seed,
        temperature=temperature,
        batch=batch,
        sampler=sampler,
        self_cond=self_cond,
        prompt=prompt,
        suffix=suffix,
    )
    records = [_record(loaded, index, ids, keep_special) for index, ids in enumerate(rows.tolist())]
    if out is None:
        print("\n".join(printable(record["text"]) for record in records))
    else:
        out = user_path(out)
        LocalStore(out.parent).write(out.name, "".join(f"{json.dumps(record)}\n" for record in records).encode())
        say(f"Wrote {count} samples to {out}")


def score(
    file: Annotated[Path, typer.Argument(help="A JSON list of texts, an object with one, JSON Lines or plain text.")],
    field: Annotated[
        str | None, typer.Option(help="The field with the text. By default `text`, or the only one.")
    ] = None,
    reference: Annotated[Path | None, typer.Option(help="Real texts in any such file, for MMD and MAUVE.")] = None,
    reference_field: Annotated[str | None, typer.Option(help="As --field, for the reference.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="That of the file's `token_ids`, to leave its padding out of entropy.")
    ] = None,
    scorer: Annotated[str, typer.Option(help="A causal language model: a hub id or a folder.")] = EvalSettings().scorer,
    protocol: Annotated[str, typer.Option(help="paper, langflow or mdlm.")] = "paper",
    batch: Batch = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """GenPPL, entropy and repetition of any texts, and their distance from real ones."""
    from langdit.evaluation.texts import ScoreOptions, score_file

    if protocol.lower() not in get_args(Protocol):
        raise InputError(f"--protocol {protocol}: not a known value. {suggest(protocol, get_args(Protocol))}")
    scorer = _located("eval.scorer", scorer)
    tokenizer = tokenizer and _located("data.tokenizer", tokenizer)
    asked = ScoreOptions(scorer, cast(Protocol, protocol.lower()), batch, device, field, reference_field, tokenizer)
    metrics = score_file(
        user_path(file), reference and user_path(reference), asked, lambda remark: say(remark, "yellow")
    )
    if as_json:
        print(
            json.dumps(
                {
                    key: None if isinstance(value, float) and math.isnan(value) else value
                    for key, value in metrics.items()
                },
                indent=1,
            )
        )
    else:
        units = {key.removesuffix("_unit"): f" (in {metrics.pop(key)} units)" for key in ERROR_UNITS}
        for key, value in metrics.items():
            shown = (MISSING if math.isnan(value) else f"{value:.6g}") if isinstance(value, float) else value
            print_line(f"{key:<20}{shown}{units.get(key, '')}")
