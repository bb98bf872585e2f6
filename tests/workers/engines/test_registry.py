"""Which engines there are, and what their shared base needs."""

import subprocess
import sys
from typing import get_args

from tests.support.paths import ROOT
from workers.api.config import EngineName
from workers.engines.registry import LOADERS


def test_every_engine_that_a_config_can_name_has_a_loader():
    assert LOADERS.keys() == set(get_args(EngineName))


def test_the_base_and_the_check_of_a_checkpoint_import_no_torch():
    modules = "workers.engines.base.engine, workers.engines.base.loop, workers.engines.torch.servable"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
