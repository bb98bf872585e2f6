// The cards of the last minutes. A card's `figure`, and each `label` of its legend, are of the whole window.

const compact = (value) => value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const PERCENTILES = { p50: "blue", p90: "amber dashed", p99: "red dotted" };
const ERRORS = { failed: ["red", "failed (5xx)"], refused: ["amber", "refused (429)"], invalid: ["grey", "invalid (4xx)"] };

const latencyCard = (title, name, least) => ({
  title, tick: duration, least,
  figure: ({ window }) => (window[name] ? [duration(window[name].p50), "median"] : ["-", "no tokens"]),
  series: Object.entries(PERCENTILES).map(([rank, style]) => ({
    style,
    value: (step) => step[name]?.[rank],
    label: (window) => (window[name] ? `${rank} ${duration(window[name][rank])}` : rank),
  })),
});

const CARDS = {
  queue: {
    title: "Queue", tick: compact, least: 2,
    figure: (_, { queued, in_flight }) => [
      `${number(queued.prefill + queued.decode)} queued`, `now, of ${number(in_flight)} in flight`],
    series: [
      { style: "amber", value: (step) => step.peak_queued, label: (window) => `queued, peak ${number(window.peak_queued)}` },
      { style: "blue dashed", value: (step) => step.peak_in_flight,
        label: (window) => `in flight, peak ${number(window.peak_in_flight)}` },
    ],
  },
  throughput: {
    title: "Throughput", tick: compact, least: 2,
    figure: ({ steps, step_seconds }) => [
      `${number(steps.at(-2)?.tokens_a_second ?? 0)} tokens/s`, `in the last whole ${step_seconds} s`],
    series: [{ style: "blue", value: (step) => step.tokens_a_second,
      label: (window) => `${count(window.output_tokens, "output token")}, ${count(window.requests, "request")}` }],
  },
  errors: {
    title: "Errors", tick: compact, least: 2,
    figure: ({ window }) => [number(window.failed + window.refused + window.invalid), `of ${count(window.requests, "request")}`],
    series: Object.entries(ERRORS).map(([name, [style, words]]) => ({
      style, bars: true, value: (step) => step[name], label: (window) => `${number(window[name])} ${words}`,
    })),
  },
  first_token: latencyCard("Time to first token", "first_token", 0.01),
  token_gap: latencyCard("Time between tokens", "token_gap", 0.002),
  cache: {
    title: "Cache hit rate", tick: percent, least: 1,
    figure: ({ window }) => [percent(window.cache_hit_rate), window.prompt_tokens ? "" : "no prompts"],
    series: [{ style: "green", value: (step) => step.cache_hit_rate,
      label: (window) => `${number(window.cached_tokens)} of ${count(window.prompt_tokens, "prompt token")}` }],
  },
};

const percentiles = (found) => found && Object.entries(found).map(([rank, value]) => `${rank} ${duration(value)}`).join(", ");
const STEP_COLUMNS = {
  "From": (step) => clock(step.at),
  "Queued": (step) => number(step.peak_queued),
  "In flight": (step) => number(step.peak_in_flight),
  "Tokens/s": (step) => (step.tokens_a_second === null ? "" : number(step.tokens_a_second)),
  "Errors": (step) => Object.keys(ERRORS).filter((name) => step[name]).map((name) => `${step[name]} ${name}`).join(", "),
  "First token": (step) => percentiles(step.first_token),
  "Token gap": (step) => percentiles(step.token_gap),
  "Cache hits": (step) => (step.prompt_tokens ? percent(step.cache_hit_rate) : ""),
};

$("#charts").append(...Object.keys(CARDS).map((id) => html("section", { id, class: "card" })));

function showHistory(seen) {
  const { history } = seen, minutes = `last ${history.window_seconds / 60} minutes`;
  update($("#window"), `The ${minutes}`);
  const start = seen.now - seen.started_at < history.window_seconds ? `; the server started at ${clock(seen.started_at)}` : "";
  update($("#step"), `all routers, in steps of ${history.step_seconds} s${start}`);
  for (const [id, card] of Object.entries(CARDS)) {
    const [figure, aside] = card.figure(history, seen), section = $(`#${id}`);
    const { paddingLeft, paddingRight } = getComputedStyle(section);
    const width = Math.max(CHART.leastWidth, section.clientWidth - parseFloat(paddingLeft) - parseFloat(paddingRight));
    update(section,
      html("h3", {}, card.title),
      html("p", { class: "figure" }, figure, " ", html("small", {}, aside)),
      html("p", { class: "legend" }, ...card.series.map((each) => html("span", {}, swatch(each), each.label(history.window)))),
      drawChart(card, history, width, `${card.title} in the ${minutes}. The page ends with its figures as a table.`));
  }
  if ($("#steps").open) updateTable($("#steps table"), STEP_COLUMNS, [...history.steps].reverse(), (step) => step.at);
}
