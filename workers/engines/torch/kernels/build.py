"""Compiles the C in `c/`, once for each instruction set. The package's build runs this, so it imports no more
than the standard library. In a checkout, run it again after the C changes:

    python -m workers.engines.torch.kernels.build
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

FOLDER = Path(__file__).parent
SOURCES = FOLDER / "c"
INSTRUCTION_SETS = {
    "x86_64": {"avx512": "-mavx512f -mavx2 -mfma -mf16c", "avx2": "-mavx2 -mfma -mf16c"},
    "aarch64": {"neon": ""},
}
"""For each kind of machine, the best first."""
# The compiler must not fuse or reorder arithmetic, which would change the bits from one build to the next.
FLAGS = "-std=gnu11 -O2 -ffp-contract=off -fno-math-errno -fopenmp"
_AS_LIBRARY = "-fPIC -shared -Wl,-Bsymbolic"


class BuildError(Exception):
    pass


def library_name(instruction_set: str) -> str:
    """It has a digest of the source, so that a library from another source is never found."""
    digest = hashlib.sha256(repr((FLAGS, INSTRUCTION_SETS)).encode())
    for path in sorted(SOURCES.glob("*.[ch]")):
        digest.update(path.read_bytes())
    return f"{instruction_set}-{digest.hexdigest()[:16]}.so"


def build(
    folder: Path = FOLDER, machine: str = platform.machine(), compiler: Sequence[str] = ()
) -> list[Path]:
    """Make the libraries that `folder` lacks, and remove its stale ones. The compiler is `CC` by default."""
    if machine not in INSTRUCTION_SETS:
        raise BuildError(f"there are none for {machine}")
    compiler = compiler or shlex.split(os.environ.get("CC") or "cc")
    libraries = {folder / library_name(name): flags for name, flags in INSTRUCTION_SETS[machine].items()}
    for stale in set(folder.glob("*.so")) - libraries.keys():
        stale.unlink(missing_ok=True)
    with ThreadPoolExecutor() as threads:
        missing = [library for library in libraries if not library.exists()]
        list(threads.map(lambda library: _compile(compiler, libraries[library], library), missing))
    return list(libraries)


def _compile(compiler: Sequence[str], flags: str, library: Path) -> None:
    command = [*compiler, *f"{FLAGS} {_AS_LIBRARY} {flags}".split(), *map(str, sorted(SOURCES.glob("*.c")))]
    try:
        # Others may build or load it meanwhile, so it appears whole.
        with TemporaryDirectory(dir=library.parent) as scratch:
            draft = Path(scratch, library.name)
            subprocess.run([*command, "-o", draft], check=True, capture_output=True, text=True)
            draft.replace(library)
    except OSError as error:
        raise BuildError(str(error)) from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{compiler[0]} failed:\n{error.stderr}") from error


if __name__ == "__main__":
    try:
        build()
    except BuildError as error:
        sys.exit(f"The CPU kernels were not built: {error}")
