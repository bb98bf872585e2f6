"""vLLM's CPU build uses Triton only if that has a back end named `cpu`. The interpreter never calls it."""

from triton.backends import compiler


class Compiler(compiler.BaseBackend):
    hash = parse_options = add_stages = load_dialects = get_module_map = None

    @staticmethod
    def supports_target(target):
        return False
