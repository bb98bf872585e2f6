"""How `baton serve` lists its many flags, and answers those that it does not have."""

import difflib
import re
from typing import Any

import typer
from typer.core import TyperCommand

from orchestrator.config.other_servers import advice_for
from orchestrator.tools.terminal import plain

# Each by its first setting.
_SECTIONS = {
    "model": "Model",
    "prefill": "Workers and routers",
    "engine": "Engine",
    "host_cache_gib": "Cache tiers",
    "handoff": "Handoff",
    "host": "HTTP and logs",
    "start_seconds": "Deadlines and probes",
    "planner_gpus": "Planner",
    "api_keys": "Security",
    "name": "Ray",
    "config": "Other options",
}
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*")
_ENGINE_OPTIONS = "An option of the engine itself goes in --vllm-options or --sglang-options."


class ServeCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        title = "Arguments"
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            title = _SECTIONS.get(parameter.name or "", title)
            if record := parameter.get_help_record(ctx):
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Names all unknown flags at once, since they come as a whole command line of another server."""
        takes_value = {
            flag: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for flag in (*parameter.opts, *parameter.secondary_opts)
        }
        unknown, words = [], iter(args)
        for word in words:
            if word == "--":
                break
            if takes_value.get(word):
                next(words, None)
            elif (flag := _FLAG.match(word)) and flag[0] not in takes_value:
                unknown.append(flag[0])
        for name in unknown:
            typer.echo(plain(f"baton: {_refusal(name, list(takes_value))}"), err=True)
        if unknown:
            raise typer.Exit(2)
        return super().parse_args(ctx, args)


def _refusal(flag: str, known: list[str]) -> str:
    if advice := advice_for(flag):
        return f"{flag} is a flag of vLLM or SGLang; {advice}"
    if near := difflib.get_close_matches(flag.replace("_", "-"), known, n=1, cutoff=0.8):
        return f"there is no flag {flag}; did you mean {near[0]}?"
    return f"there is no flag {flag}; `baton serve --help` lists them. {_ENGINE_OPTIONS}"
