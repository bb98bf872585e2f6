"""`baton serve`, whose flags are made from the config's fields."""

import os
from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from orchestrator.config.errors import ConfigError
from orchestrator.config.settings import Config, is_switch
from orchestrator.config.sources import load_config


def serve(model_argument: str | None = None, config: Path | None = None, **flags: Any) -> None:
    """Serve a model until interrupted. Each flag is also a BATON_* variable and a key of --config."""
    from orchestrator.cluster.supervisor import supervise
    from workers.checkpoint.files import CheckpointError

    try:
        if model_argument is not None:
            if flags["model"] not in (None, model_argument):
                raise ConfigError(
                    f"the model is given as {model_argument!r} and as {flags['model']!r}; keep one"
                )
            flags["model"] = model_argument
        load = partial(load_config, flags, os.environ, config)
        asked = load()
        status = supervise(partial(_check, asked), partial(_reload, asked, load), embedded=not asked.address)
    except (ConfigError, CheckpointError) as error:
        typer.echo(f"baton: {error}", err=True)
        raise typer.Exit(2) from None
    raise typer.Exit(status)


def _check(asked: Config) -> Config:
    from orchestrator.cluster.preflight import preflight  # Slow, so the driver is started first.

    return preflight(asked)


def _reload(asked: Config, load: Callable[[], Config], running: Config) -> dict[str, Any]:
    from orchestrator.cluster.preflight import check_changes

    return check_changes(asked, running, load())


def _option(name: str, field: FieldInfo) -> Parameter:
    """An option that is None unless given, and passes its text on for the config to judge."""
    kind = field.annotation
    if get_origin(kind) is Literal:
        metavar = "|".join(get_args(kind))
    else:
        metavar = "N" if {kind, *get_args(kind)} & {int, float} else "TEXT"
    shown = ("off", "on")[field.default] if isinstance(field.default, bool) else field.default
    default = "" if shown in (None, ()) else f" Default: {shown}."
    option = typer.Option(help=f"{field.description}{default}", metavar=None if is_switch(field) else metavar)
    # A list's flag may be repeated.
    given = bool if is_switch(field) else list[str] if get_origin(kind) is tuple else str
    annotation = Annotated[given | None, option]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_FILE = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of settings.")]
_MODEL = Annotated[str | None, typer.Argument(metavar="MODEL", help="The same as --model.")]
_PARAMETERS = [
    Parameter("model_argument", Parameter.KEYWORD_ONLY, default=None, annotation=_MODEL),
    *(_option(name, field) for name, field in Config.model_fields.items()),
    Parameter("config", Parameter.KEYWORD_ONLY, default=None, annotation=_FILE),
]
serve.__signature__ = Signature(_PARAMETERS)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
