// The tables: workers and routers, cache tiers, and slow and failed requests.

const PAGE_STATES = ["live", "pinned", "quarantined", "cached", "free"];
const STATE_STYLES = { ready: "good", starting: "dim", leaving: "dim", slow: "warn" };
const FEW_REQUESTS = 5;
const block = (style, text) => (text ? html("div", { class: style }, text) : "");

function pagesCell({ pages }) {
  if (!pages) return "";
  const total = PAGE_STATES.reduce((sum, state) => sum + pages[state], 0);
  let x = 0;
  const parts = PAGE_STATES.map((state) =>
    svg("rect", { class: state, x: (x += pages[state]) - pages[state], width: pages[state], height: 1 }));
  const counts = PAGE_STATES.filter((state) => pages[state] || ["live", "free"].includes(state)).map((state) =>
    html("span", {}, swatch({ style: state, bars: true }), `${number(pages[state])} ${state}`));
  const frame = { class: "pages", viewBox: `0 0 ${total || 1} 1`, preserveAspectRatio: "none", "aria-hidden": true };
  return [svg("svg", frame, ...parts), html("div", { class: "legend" }, ...counts)];
}

const WORKER_COLUMNS = {
  "Name": ({ id }) => block("id whole", id),
  "State": ({ state, reason, at }) => [
    html("strong", { class: STATE_STYLES[state] ?? "bad" }, at ? `${state} at ${clock(at)}` : state),
    block("dim wraps", reason)],
  "Host": ({ host }) => block("wraps", host),
  "Ray replica": ({ replica }) => block("id whole", replica),
  "Running": ({ running }) => running,
  "Waiting": ({ waiting }) => waiting,
  "Pages": pagesCell,
};

const TIER_COLUMNS = {
  "Worker": ({ worker }) => block("id whole", worker),
  "Tier": ({ name }) => name,
  "Size": (tier) => `${mebibytes(tier.used_bytes)} of ${mebibytes(tier.limit_bytes)}`,
  "Hit rate": (tier) => percent(tier.hit_rate),
  "Faults": ({ faults }) => faults,
};

function showWorkers({ workers, unready, routers, lost }) {
  const silent = unready.filter(({ id }) => !workers.some((worker) => worker.id === id));
  updateTable($("#workers"), WORKER_COLUMNS, [...silent, ...workers, ...routers, ...lost], ({ id }) => id);
  const tiers = workers.flatMap(({ id, tiers = [] }) => tiers.map((tier) => ({ worker: id, ...tier })));
  $("#tiers").hidden = !tiers.length;
  updateTable($("#tiers table"), TIER_COLUMNS, tiers, ({ worker, name }) => `${worker} ${name}`);
}

const stageName = (stage) => stage.replaceAll("_", " ");
const REQUEST_COLUMNS = {
  "Ended": (request) => block("whole", clock(request.ended_at)),
  "Request": ({ id, caller_id, key, api }) => [
    block("id wraps", id), block("dim wraps", [api, key && `key ${key}`, caller_id && `caller's id ${caller_id}`].filter(Boolean).join(", "))],
  "Outcome": ({ status, error, slow, failures }) => [
    html("strong", { class: status >= 500 ? "bad" : "warn" },
      error ? `${status >= 500 ? "failed" : "refused"} with ${status}` : `slow in ${stageName(slow)}`),
    ...[error, !error && status === 499 && "the caller hung up", ...failures].map((text) => block("dim wraps", text))],
  "Time": ({ seconds, first_token_seconds: first, stages }) => [
    duration(seconds) + (first === null ? "" : `, first token after ${duration(first)}`),
    block("dim", Object.entries(stages).filter(([, spent]) => spent)
      .map(([stage, spent]) => `${stageName(stage)} ${duration(spent)}`.replaceAll(" ", "\u00a0")).join(", "))],
  "Tokens": (request) => request.prompt_tokens === 0 ? "" : [
    block("whole", `${number(request.prompt_tokens)} in, ${number(request.output_tokens)} out`),
    block("dim", `${number(request.cached_tokens)} cached`)],
  "Workers": ({ workers, retries }) => [
    ...workers.map((id) => block("id whole", id)), block("dim", retries && `retried ${count(retries, "time")}`)],
};

const recent = { answer: null, failure: null, asking: false, showsAll: false };

function showRequests() {
  const { answer, failure, showsAll } = recent, requests = answer?.requests ?? [], button = $("#requests button");
  const about = answer ? `newest first; slow means a delay of ${duration(answer.slow_seconds)} or more` : "";
  update($("#requests .heading .dim"), failure ? `No answer since ${clock(failure.since)}. ${failure.cause}` : about);
  $("#requests .card").classList.toggle("stale", Boolean(failure));
  updateTable($("#requests table"), REQUEST_COLUMNS, showsAll ? requests : requests.slice(0, FEW_REQUESTS), ({ id }) => id);
  update($("#requests .card > p"), requests.length ? "" : answer ? "None." : "Not known yet.");
  button.hidden = requests.length <= FEW_REQUESTS;
  update(button, showsAll ? `Show the newest ${FEW_REQUESTS}` : `Show all ${requests.length}`);
}

async function refreshRequests() {
  if (recent.asking) return;
  const since = recent.failure?.since ?? Date.now() / 1000;
  recent.asking = true;
  try {
    Object.assign(recent, { answer: await read("requests", "requests"), failure: null });
  } catch (error) {
    recent.failure = { since, cause: error.message };
  }
  recent.asking = false;
  showRequests();
}

$("#requests button").onclick = () => {
  recent.showsAll = !recent.showsAll;
  showRequests();
};
