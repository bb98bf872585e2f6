"""Takes the docs' picture of the status page, from a real server under a few minutes of chats."""

import argparse
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.browser import Page, chromium
from tests.support.cluster import free_port, serve
from tests.support.network import isolate
from tests.support.paths import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is a relay race?", "Why is the sky blue?", "How do bees find flowers?", "Who built Rome?"]
USERS, TURNS, WIDTH = 5, 3, 1240


def chat(baton, user, until):
    chosen = random.Random(user)
    for turn in itertools.count():
        if turn % TURNS == 0:
            messages = [{"role": "system", "content": f"Chat {user}.{turn}. Answer in plain words."}]
        time.sleep(chosen.uniform(0, 10))
        if time.monotonic() > until:
            return
        messages.append({"role": "user", "content": chosen.choice(QUESTIONS)})
        body = {"messages": messages, "max_tokens": chosen.randrange(20, 80)}
        reply = baton.http.post("/v1/chat/completions", json=body).raise_for_status()
        messages.append({"role": "assistant", "content": reply.json()["choices"][0]["message"]["content"]})


def main(seconds):
    isolate()
    flags = {"dashboard": True, "dashboard_port": free_port(), "served_model_name": None, "routers": 2}
    with (
        serve(MODEL, embedded=True, max_sequences=2, **flags) as baton,
        chromium() as browser,
        ThreadPoolExecutor(USERS) as threads,
    ):
        users = [threads.submit(chat, baton, user, time.monotonic() + seconds + 5) for user in range(USERS)]
        time.sleep(seconds)
        browser.get(baton.url)
        browser.execute_cdp_cmd("Emulation.setScrollbarsHidden", {"hidden": True})
        page = Page(browser)
        page.emulate(WIDTH)
        page.shows("#requests", "newest first")
        workers = page.find("#workers").rect
        page.emulate(WIDTH, height=round(workers["y"] + workers["height"]) + 24)
        browser.save_screenshot(ROOT / "docs/status.png")
        for each in users:
            each.result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="how long the chats go on")
    main(parser.parse_args().seconds)
