// Draws the history's steps over a time axis and a value axis that starts at 0.

const CHART = { height: 112, left: 50, right: 6, top: 8, bottom: 20, leastSeconds: 180, leastWidth: 200, labelWidth: 54 };

// The least round value that holds `peak`, and whose half is round too.
function axisTop(peak) {
  const unit = 10 ** Math.floor(Math.log10(peak));
  return unit * [1, 2, 4, 6, 8, 10].find((factor) => unit * factor >= peak * (1 - 1e-9));
}

function swatch({ style, bars }) {
  const mark = bars ? svg("rect", { x: 6, width: 10, height: 10 }) : svg("path", { class: `line ${style}`, d: "M0,5H16" });
  return svg("svg", { class: `swatch ${style}`, "aria-hidden": true }, mark);
}

// Each of `series` has a `style`, and a `value` for a step, which may be null. Those with `bars` are stacked.
function drawChart({ series, tick, least }, history, width, description) {
  const { steps, step_seconds: stepSeconds } = history;
  const end = steps.at(-1).at + stepSeconds, start = Math.min(steps[0].at, end - CHART.leastSeconds);
  const values = (step) => series.map(({ value }) => value(step) ?? 0);
  const height = (step) => (series[0].bars ? values(step).reduce((a, b) => a + b) : Math.max(...values(step)));
  const top = axisTop(Math.max(least, ...steps.map(height)));
  const right = width - CHART.right, floor = CHART.height - CHART.bottom;
  const x = (at) => CHART.left + ((right - CHART.left) * (at - start)) / (end - start);
  const y = (value) => floor - ((floor - CHART.top) * value) / top;

  const valueAxis = [0, top / 2, top].flatMap((value) => [
    svg("path", { class: "grid", d: `M${CHART.left},${y(value)}H${right}` }),
    svg("text", { x: CHART.left - 6, y: y(value) + 4, "text-anchor": "end" }, value ? tick(value) : "0"),
  ]);
  const timeAxis = [], apart = 60 * Math.ceil(CHART.labelWidth / (x(60) - x(0)));
  for (let at = Math.ceil(start / apart) * apart; at <= end; at += apart) {
    const label = { x: Math.min(x(at), width - 18), y: CHART.height - 3, "text-anchor": "middle" };
    timeAxis.push(svg("path", { class: "grid", d: `M${x(at)},${floor}v5` }), svg("text", label, clock(at).slice(-8, -3)));
  }

  function line({ value, style }) {
    const points = steps.map((step) => (value(step) == null ? null : [x(step.at + stepSeconds / 2), y(value(step))]));
    const d = points.map((point, i) => (point ? `${points[i - 1] ? "L" : "M"}${point}` : "")).join("");
    const alone = points.filter((point, i) => point && !points[i - 1] && !points[i + 1]);
    const dots = alone.map(([cx, cy]) => svg("circle", { cx, cy, r: 2.5 }));
    return svg("g", { class: `series ${style}` }, svg("path", { class: "line", d }), ...dots);
  }
  function bars({ value, style }, index) {
    const bar = (step) => {
      const upper = values(step).slice(0, index + 1).reduce((a, b) => a + b);
      const size = { width: x(stepSeconds) - x(0) - 1, height: floor - y(value(step)) };
      return svg("rect", { x: x(step.at), y: y(upper), ...size });
    };
    return svg("g", { class: `series ${style}` }, ...steps.filter(value).map(bar));
  }
  // The first series is drawn last, and so on top.
  const marks = series.map((each, index) => (each.bars ? bars(each, index) : line(each))).reverse();
  const frame = { class: "chart", viewBox: `0 0 ${width} ${CHART.height}`, role: "img", "aria-label": description };
  return svg("svg", frame, ...valueAxis, ...timeAxis, ...marks);
}
