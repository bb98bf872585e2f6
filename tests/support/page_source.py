"""A NIXL agent over numbered pages. Run as a module, it offers them until it is killed."""

import os
import pickle
import sys
import uuid

import torch

from tests.support.devices import numbered_pages
from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.store import PageStore
from transfer.protocol.settings import HandoffSettings
from transfer.transports.nixl_agent import NixlAgent

PAGE_BYTES = 2**18


def start_agent(pool):
    """Returns its name too."""
    name, layout = uuid.uuid4().hex, Layout((Plane("kv", Role.KV, 1, PAGE_BYTES, ""),))
    store = PageStore(layout, {"kv": [pool]})
    store.fence()()
    return name, NixlAgent(name, store, HandoffSettings())


if __name__ == "__main__":
    # UCX logs to standard output.
    announcements = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    name, agent = start_agent(numbered_pages(int(sys.argv[2]), PAGE_BYTES, torch.device(sys.argv[1])))
    pickle.dump((name, agent.endpoint), announcements)
    sys.stdin.read()
