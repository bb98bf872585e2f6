// The pools, the planner and the handoffs, and the buttons that resize.

const FEWEST = { prefill: 0, decode: 1 };
const PLANNER = { on: "It sizes the pools.", held: "It waits, since a pool was resized.", off: "Pools keep their sizes." };
const RESIZE_MS = 20000, DOUBLE_PRESS_MS = 600, REFUSAL_MS = 30000;

const sizing = {
  known: null, // The last `pools` and `planner` that the server gave.
  silentSince: null, // Of Ray's dashboard.
  changedAt: 0, busy: false,
  refusal: null, // Its `text`, when it came, and whether it `passes` once the server answers again.
  onChange: () => {},
};

function noteSizes(seen, askedAt) {
  sizing.silentSince = seen.scaling_error_since ? sizing.silentSince ?? seen.scaling_error_since : null;
  // An answer from before a change would put the old sizes back.
  if (seen.pools && askedAt >= sizing.changedAt) sizing.known = { pools: seen.pools, planner: seen.planner };
  const { refusal } = sizing;
  if (refusal && seen.pools && askedAt > refusal.at + (refusal.passes ? 0 : REFUSAL_MS)) sizing.refusal = null;
}

function poolDetails({ starting = 0, unplaced = 0, leaving = 0, failure = "" }, queued) {
  const others = { starting: starting - unplaced, "waiting for a node": unplaced, leaving };
  const states = Object.entries(others).filter(([, workers]) => workers).map(([state, workers]) => `${workers} ${state}`);
  return [...states, ...(failure ? ["a start failed"] : []), `${count(queued, "request")} queued`].join(", ");
}

function showPools(seen, live) {
  const { known, silentSince, refusal } = sizing, usable = live && Boolean(seen.pools);
  const silence = silentSince ? `Ray's dashboard: no answer since ${clock(silentSince)}.` : seen.scaling_error;
  update($("#pools-note"), silence ?? "");
  $("#pools-note").className = silentSince ? "bad" : "dim";
  update($("#refusal"), refusal?.text ?? "");
  for (const role in FEWEST) {
    const pool = known?.pools[role];
    const ready = seen.workers.filter((worker) => worker.role === role && ["ready", "slow"].includes(worker.state)).length;
    update($(`#${role} .figure`), pool ? `${pool.ready} of ${pool.target} ready` : known ? "none" : `${ready} ready`);
    $(`#${role} .figure`).className = `figure ${pool?.ready < pool?.target ? (pool.ready ? "warn" : "bad") : ""}`;
    update($(`#${role} .dim`), poolDetails(pool ?? {}, seen.queued[role]));
    for (const button of document.querySelectorAll(`#${role} button`)) {
      setEnabled(button, usable && pool?.target + Number(button.dataset.step) >= FEWEST[role]);
    }
  }
  update($("#planner .figure"), known?.planner ?? "unknown");
  update($("#planner .dim"), PLANNER[known?.planner] ?? "");
  setEnabled($("#release"), usable && known?.planner === "held");
  for (const card of document.querySelectorAll(".pool")) {
    card.classList.toggle("stale", Boolean(known && !seen.pools));
    card.setAttribute("aria-busy", sizing.busy);
  }
}

function showHandoffs({ handoffs: { committed = 0, ...failed }, moved_bytes, started_at }) {
  const details = [
    ...Object.entries(failed).map(([outcome, handoffs]) => `${number(handoffs)} ${outcome}`),
    ...Object.entries(moved_bytes).map(([way, bytes]) => `${(bytes / 1e6).toFixed(1)} MB over ${way}`)];
  update($("#handoffs h3"), `Handoffs since ${clock(started_at)}`);
  update($("#handoffs .figure"), `${number(committed)} committed`);
  update($("#handoffs .dim"), details.join(", "));
}

// Gives a refusal, or null. It looks before it sends: a router that hangs would carry out the order on waking.
async function sendChange(body, role) {
  const [subject, verb] = role ? [`The ${role} pool`, "resized"] : ["The planner", "released"];
  const notDone = (cause, passes) => ({ text: `${subject} was not ${verb}. ${cause}`, passes });
  const shown = sizing.known.pools[role]?.target;
  try {
    const { pools, planner, scaling_error } = await read("overview", "verdict");
    if (!pools) return notDone(scaling_error, true);
    sizing.known = { pools, planner };
    if (pools[role]?.target !== shown) return notDone(`Its size has just been set to ${pools[role]?.target} from elsewhere.`);
  } catch (error) {
    return notDone(error.message, true);
  }
  try {
    sizing.known = await call("scale", body, RESIZE_MS);
    return null;
  } catch (error) {
    if (error.status < 500) return notDone(error.message);
    return { text: `${subject} may not have been ${verb}. ${error.message}`, passes: true };
  }
}

async function press(event, body, role) {
  if (sizing.busy || event.detail > 1) return;
  const pause = new Promise((resolve) => setTimeout(resolve, DOUBLE_PRESS_MS));
  Object.assign(sizing, { busy: true, refusal: null });
  sizing.onChange();
  const refusal = await sendChange(body, role);
  Object.assign(sizing, { changedAt: performance.now(), refusal: refusal && { ...refusal, at: performance.now() } });
  sizing.onChange();
  await pause;
  sizing.busy = false;
  sizing.onChange();
}

for (const role in FEWEST) {
  for (const button of document.querySelectorAll(`#${role} button`)) {
    const size = () => sizing.known.pools[role].target + Number(button.dataset.step);
    button.onclick = (event) => press(event, { [role]: size() }, role);
    // Enter, held down, would press again and again.
    button.onkeydown = (event) => void (event.repeat && event.key === "Enter" && event.preventDefault());
  }
}
$("#release").onclick = (event) => press(event, { release: true });
