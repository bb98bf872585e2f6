"""What vLLM loads in each of its processes, before any kernel runs."""

import ast
import functools
from types import SimpleNamespace

from triton import language
from triton.runtime import interpreter
from vllm.platforms.cpu import CpuPlatform


@functools.cache
def install():
    interpreter.FunctionRewriter.ast_transformer = _TensorLoops()
    _type_comparisons()
    _skip_work_for_devices()
    _schedule_ahead()


class _TensorLoops(interpreter.ASTTransformer):
    """A compiled loop's variable is a tensor, and kernels call `.to` on it. The interpreter's is an int."""

    def visit_For(self, loop):
        if "static_range" not in ast.unparse(loop.iter):
            (assignment,) = ast.parse(f"{loop.target.id} = {loop.target.id}").body
            for node in ast.walk(assignment):
                ast.copy_location(node, loop.target)
            # The interpreter makes a tensor of whatever is assigned.
            loop.body.insert(0, assignment)
        return self.generic_visit(loop)


def _type_comparisons():
    """The interpreter gives a comparison the type of its operands, so a broadcast one is no longer a mask."""
    operate = interpreter.InterpreterBuilder.binary_op

    def binary_op(*arguments):
        result = operate(*arguments)
        if result.data.dtype == bool:
            result.dtype = language.int1
        return result

    interpreter.InterpreterBuilder.binary_op = binary_op


def _skip_work_for_devices():
    """Most of a launch goes to copying its arguments, and to patching the language and restoring it."""
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor._init_args_hst = lambda self, arguments, keywords: (arguments, keywords)
    interpreter.GridExecutor._restore_args_dev = lambda *arguments: None


def _schedule_ahead():
    """On a GPU, a step is scheduled while the last one runs. The CPU platform turns that off."""
    update = CpuPlatform.check_and_update_config

    def keep_async_scheduling(config):
        chosen = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = chosen

    CpuPlatform.check_and_update_config = staticmethod(keep_async_scheduling)
