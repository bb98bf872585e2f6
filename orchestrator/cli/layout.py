"""`baton layout`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from transfer.pages.layout import Layout, Plane, Role
from workers.api.config import DType, EngineConfig, IndexDType
from workers.api.vllm_options import UnsupportedError
from workers.api.vllm_requirements import check_heads
from workers.checkpoint.files import Checkpoint, CheckpointError, locate, read_json


def layout(
    model: Annotated[str, typer.Argument(help="A folder, a config.json or a hub name.")],
    prompt_tokens: Annotated[int, typer.Option(min=1, max=1 << 24, help="The prompt to hand off.")] = 32768,
    link_gbps: Annotated[float, typer.Option(min=0.001, help="The link's speed in Gbit/s.")] = 100.0,
    dtype: Annotated[DType, typer.Option(help="Of the state; auto is the checkpoint's.")] = "auto",
    index_dtype: Annotated[IndexDType, typer.Option(help="Of index-K; auto follows --dtype.")] = "auto",
    decode_gpus_per_worker: Annotated[int, typer.Option(min=1, help="The ranks that pull the pages.")] = 1,
) -> None:
    """Print a model's planes, their sizes and the time of a handoff, from its config alone."""
    try:
        checkpoint = _open(model)
        found = _layout_of(checkpoint, dtype, index_dtype)
        if decode_gpus_per_worker > 1:
            check_heads(checkpoint.config, [decode_gpus_per_worker])
    except (CheckpointError, UnsupportedError) as error:
        typer.echo(f"error: cannot lay out {model}: {error}", err=True)
        raise typer.Exit(1) from None
    typer.echo(_report(found, prompt_tokens, link_gbps, _copies(checkpoint, decode_gpus_per_worker)))


def _copies(checkpoint: Checkpoint, ranks: int) -> int:
    """How many ranks hold each KV head, and so pull it. MLA's cache is one head."""
    config = checkpoint.config
    heads = 1 if checkpoint.model_type.startswith("deepseek") else config.get("num_key_value_heads") or ranks
    return ranks // math.gcd(ranks, heads)


def _open(model: str) -> Checkpoint:
    path = Path(model).expanduser()
    return Checkpoint(path.parent, read_json(path)) if path.is_file() else locate(model, weights=False)


def _layout_of(checkpoint: Checkpoint, dtype: DType, index_dtype: IndexDType) -> Layout:
    import torch

    from workers.engines.torch.models import ARCHITECTURES, model_class
    from workers.engines.torch.options import ModelOptions

    if checkpoint.model_type not in ARCHITECTURES:
        raise CheckpointError(
            f"model_type {checkpoint.model_type!r} is not one of {', '.join(ARCHITECTURES)}"
        )
    config = checkpoint.config
    name = (config.get("dtype") or config.get("torch_dtype")) if dtype == "auto" else dtype
    # A quantised checkpoint may name no float type; its state is 16-bit.
    state_dtype = getattr(torch, name) if name in ("float32", "float16") else torch.bfloat16
    options = ModelOptions(state_dtype, torch.device("cpu"), EngineConfig.page_tokens, index_dtype)
    try:
        return model_class(checkpoint.model_type).layout(config, options)
    except KeyError as error:
        raise CheckpointError(f"config.json lacks {error}") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise CheckpointError(f"config.json has a value of the wrong kind ({error})") from None


@dataclass(frozen=True)
class _Cost:
    """In bytes."""

    token: float
    sequence: float
    handoff: int

    @classmethod
    def of(cls, plane: Plane, pages: int) -> "_Cost":
        token, handoff = plane.page_bytes / plane.page_tokens, pages * plane.page_bytes
        if plane.lookback is None:
            return cls(token, 0, handoff)
        return cls(0, token * (plane.ratio + plane.lookback), handoff)

    def cells(self) -> list[str]:
        return [f"{size:,.0f}" if size else "-" for size in (self.token, self.sequence, self.handoff)]


def _report(layout: Layout, prompt_tokens: int, link_gbps: float, copies: int) -> str:
    manifest = layout.manifest(prompt_tokens - 1)  # decode computes the last token
    costs = {plane: _Cost.of(plane, len(manifest[plane.name]) * copies) for plane in layout.planes}
    each = costs.values()
    total = _Cost(sum(c.token for c in each), sum(c.sequence for c in each), sum(c.handoff for c in each))
    index = sum(cost.token for plane, cost in costs.items() if plane.role is Role.INDEX_K)

    rows = [["plane", "role", "page", "tokens/page", "bytes/token", "bytes/sequence", "handoff bytes"]]
    rows += [[p.name, p.role, p.format, str(p.page_tokens), *cost.cells()] for p, cost in costs.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map("{:{}{}}".format, row, "<<<>>>>", widths)) for row in rows]

    state = f"State: {total.token:,.0f} bytes a token"
    state += f" ({index:,.0f} of them index-K)" if index else ""
    state += f" plus {_size(total.sequence)} a sequence" if total.sequence else ""
    milliseconds = total.handoff * 8 / link_gbps / 1e6
    handoff = (
        f"Handoff of a {prompt_tokens:,}-token prompt: {_size(total.handoff)}, "
        f"{milliseconds:,.2f} ms at {link_gbps:g} Gbit/s"
    )
    return "\n".join(
        [*table, "", state, handoff, f"Prefix hits end at multiples of {layout.resume_tokens} tokens"]
    )


def _size(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
