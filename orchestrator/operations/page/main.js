// Polls the overview, and says in the first line what is known: the verdict, or since when there is none.

const POLL_MS = 2000;
// A pause between polls and the longest wait for an answer. It also holds when a laptop wakes.
const STALE_MS = POLL_MS + ANSWER_MS;
const TITLES = { serving: "Serving", degraded: "Warning", down: "Cannot serve", silent: "No answer", locked: "Key needed" };

let seen = null, answeredAt = Date.now(), failure = null, locked = false, polls = 0, timer;

function verdict() {
  if (locked) return { state: "locked", summary: "Baton's status needs the admin key.", problems: [] };
  if (!failure && Date.now() - answeredAt < STALE_MS) return seen?.verdict;
  const since = clock(answeredAt / 1000);
  const summary = failure instanceof Refused ? `Baton has refused this page since ${since}.` : `Baton: no answer since ${since}.`;
  const lines = [failure?.message, "It is not known whether Baton can serve. This page keeps asking.",
    seen && "The figures below are from that time."];
  return { state: "silent", summary, problems: lines.filter(Boolean).map((text) => ({ level: "warning", text })) };
}

function showVerdict() {
  const { state, summary, problems } = verdict() ?? {};
  if (!state) return;
  $("#verdict").className = state;
  document.title = `${TITLES[state]} · Baton`;
  update($("#summary"), summary);
  update($("#problems"), ...problems.map(({ level, text }) => html("li", { class: level }, text)));
  const wasLocked = !$("#login").hidden;
  $("#login").hidden = !locked;
  if (locked !== wasLocked) $(locked ? "#key" : "#verdict").focus();
  $("main").hidden = !seen;
  $("main").classList.toggle("stale", state === "silent");
  if (seen) showPools(seen, state !== "silent");
}

function show() {
  showVerdict();
  if (!seen) return;
  update($("#model"), `Model: ${seen.model}`);
  update($("#updated"), `as of ${clock(answeredAt / 1000)}`);
  showHistory(seen);
  showHandoffs(seen);
  showWorkers(seen);
  showRequests();
}

async function poll() {
  clearTimeout(timer);
  const turn = ++polls, askedAt = performance.now();
  const answer = await read("overview", "verdict").catch((error) => error);
  if (turn !== polls) return;
  locked = Boolean(answer.isAboutKey);
  failure = answer instanceof Error ? answer : null;
  // While locked it does not poll, or it would fill the server's count of denied calls.
  if (locked) {
    update($("#key-problem"), whyRefused(answer));
    setKey("");
    seen = null;
  } else {
    timer = setTimeout(poll, POLL_MS);
  }
  if (locked || !failure) answeredAt = Date.now();
  if (!failure) {
    seen = answer;
    noteSizes(seen, askedAt);
    refreshRequests();
  }
  show();
}

$("#login").onsubmit = (event) => {
  event.preventDefault();
  const key = $("#key").value.trim().replace(/^Bearer\s+/i, "");
  const problem = key ? whyUnusable(key) : "Type or paste the admin key.";
  update($("#key-problem"), problem);
  $("#key").select();
  if (problem) return;
  setKey(key);
  poll();
};
sizing.onChange = showVerdict;
$("#steps").ontoggle = window.onresize = show;
// A browser slows the timers of a tab that is out of sight.
document.onvisibilitychange = () => document.hidden || locked || poll();
setInterval(showVerdict, 1000);
poll();
